# For `ray up deploy/ray-cluster.yaml`, on machines of your own that you can reach by SSH.
# Set the addresses and the user, and put one secret in ~/.ray/auth_token on every machine.
cluster_name: disagg

provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2]

auth:
  ssh_user: ubuntu

min_workers: 1
max_workers: 1

file_mounts:
  ~/disagg: .
rsync_exclude: [.git, .venv]

setup_commands:
  - make -C ~/disagg install && ~/disagg/.venv/bin/pip install 'ray[default]'
  - >-
    grep -qs disagg/.venv ~/.profile || echo 'export PATH=~/disagg/.venv/bin:$PATH
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0' >> ~/.profile

head_start_ray_commands:
  - ray start --head --port 6379 --include-dashboard false --disable-usage-stats
    --autoscaling-config ~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray start --address $RAY_HEAD_IP:6379
