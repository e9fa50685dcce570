/* What a step returns. After any but the first, it has written nothing. */
#define {{ PP }}_STATUS_OK 0
#define {{ PP }}_STATUS_NAN 1 /* an input holds NaN */
#define {{ PP }}_STATUS_OUTSIDE_SPACE 2 /* an input holds an index or an infinity that its space lacks */
#define {{ PP }}_STATUS_NO_LEGAL_ACTION 3 /* a mask allows nothing */
#define {{ PP }}_STATUS_NOT_FINITE 4 /* the inputs are legal, but the action or the next state would not be finite */
#define {{ PP }}_STATUS_NO_ACTION 5 /* a loop reached its limit of iterations, or an index chose no branch */
