# Each DP rank of the generation worker keeps its own requests' KV cache, and half of the experts.
model: Qwen/Qwen3-30B-A3B
context_servers:
  tensor_parallel_size: 2
generation_servers:
  tensor_parallel_size: 2
  enable_attention_dp: true
