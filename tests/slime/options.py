"""What SGLang needs to serve on a CPU, in float32."""

ON_CPU = (
    "slime.flags=--sglang-device cpu --sglang-attention-backend torch_native --sglang-dtype float32 "
    "--sglang-max-total-tokens 16384 --sglang-disable-overlap-schedule --sglang-grammar-backend none "
    "--sglang-sleep-on-idle"
)
