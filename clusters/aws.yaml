# AWS: a small head, and up to two nodes of four A10G GPUs over Ethernet, started on demand.
# This file has never been launched. See "What has run where" in docs/clusters.md.
# Fill in IMAGE_ID, and run `ray up` from the checkout's root.
# IMAGE_ID is the Deep Learning Base GPU AMI for Ubuntu 24.04 in your region:
#   aws ssm get-parameter --query Parameter.Value --output text --name \
#     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
cluster_name: raydp
auth_mode: token
max_workers: 2
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # all nodes are in one zone, so no timing includes traffic between zones
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      ImageId: IMAGE_ID
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    resources: {CPU: 48, GPU: 4}
    min_workers: 0
    max_workers: 2
    node_config:
      InstanceType: g5.12xlarge
      ImageId: IMAGE_ID
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}

file_mounts:
  ~/raydp-src: .
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git", "**/.git/**"]

setup_commands:
  # Ray's ssh has a terminal, on which apt would otherwise open a dialog and wait.
  - sudo DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l apt-get -o DPkg::Lock::Timeout=600 update -q
  - sudo DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l apt-get -o DPkg::Lock::Timeout=600 install -qy python3-venv
  - sh ~/raydp-src/clusters/install.sh
# The commands below replace Ray's defaults, which would install a nightly build and open the dashboard to the network.
head_setup_commands:
  - ~/raydp-env/bin/pip install -q -c ~/raydp-src/constraints.txt boto3
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
