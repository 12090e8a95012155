# One worker of each role. On a cluster of two nodes, each gets its own.
model: HuggingFaceTB/SmolLM2-135M-Instruct
context_servers: {num_instances: 1}
generation_servers: {num_instances: 1}
