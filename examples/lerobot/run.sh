#!/bin/sh
# From demonstrations to C: run.sh FOLDER [TRAINING STEPS]. It needs the extra `lerobot`, and lerobot[training].
set -eu
here=$(dirname "$0")

python "$here/detour.py" "$1/data"

lerobot-train --dataset.repo_id=local/detour --dataset.root="$1/data" --output_dir="$1/run" \
    --steps="${2:-3000}" --batch_size=64 --num_workers=0 --policy.push_to_hub=false --trackio.enable=false \
    --policy.type=diffusion --policy.down_dims='[32,64]' --policy.diffusion_step_embed_dim=32 \
    --policy.horizon=8 --policy.n_action_steps=4 --policy.drop_n_last_frames=3 --policy.optimizer_lr=1e-3 \
    --policy.noise_scheduler_type=DDIM --policy.num_inference_steps=10

policyport export "$1/run" -o "$1/out" --to c --env "$here/detour.py:Detour"

cc -O2 -march=native -I "$1/out/c" "$here/main.c" "$1/out/c/policy.c" -lm -o "$1/detour"
"$1/detour"
