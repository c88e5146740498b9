# Your own machines, over ssh. Fill in the four CAPITALISED values, and run `ray up` from the checkout's root.
# Each machine needs rsync, the same Python (3.11 or later, with venv), and every TCP port open to the others.
cluster_name: raydp
auth_mode: token
provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]
auth:
  ssh_user: SSH_USER
  ssh_private_key: SSH_KEY_FILE

file_mounts:
  ~/raydp-src: .
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git", "**/.git/**"]

setup_commands:
  - sh ~/raydp-src/clusters/install.sh
head_setup_commands: []
worker_setup_commands: []
# Autoscaler v2 is turned off, because with it `ray up` succeeds but never starts a worker on your own machines.
# Each node uses the address that ssh reached it on, because Ray would choose 127.0.1.1 on a node with no default route.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
worker_start_ray_commands:
  - ray stop
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
