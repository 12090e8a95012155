# Pipeline parallelism prefills long prompts with little traffic between ranks. Tensor parallelism
# shortens each decode step, and so the ITL.
model: meta-llama/Llama-3.1-70B-Instruct
max_seq_len: 32768
context_servers:
  tensor_parallel_size: 2
  pipeline_parallel_size: 2
generation_servers:
  tensor_parallel_size: 4
  itl_goal_ms: 40
