/* A generator of noise. Each thread needs its own. */
typedef struct {
    uint64_t counter;
} {{ pp }}_random;

/* Starts `random`. The same seed gives the same noise. */
void {{ pp }}_seed({{ pp }}_random *random, uint64_t seed);

/* Fills every noise input of `in`, and leaves the others. Call it before each step. */
void {{ pp }}_draw_noise({{ pp }}_inputs *in, {{ pp }}_random *random);
