# A pipeline reads long prompts with little traffic between its ranks, and tensor parallel ranks
# make each decoding step short.
model: meta-llama/Llama-3.1-70B-Instruct
max_seq_len: 32768
context_servers:
  tensor_parallel_size: 2
  pipeline_parallel_size: 2
  max_num_tokens: 4096
generation_servers:
  tensor_parallel_size: 4
  max_batch_size: 256
