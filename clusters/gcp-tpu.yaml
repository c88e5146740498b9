# Google Cloud: a small head, and one host of four TPU v5e chips, started on demand.
# This file has never been launched. See "What has run where" in docs/clusters.md.
# Fill in PROJECT_ID, and run `ray up` from the checkout's root.
cluster_name: raydp-tpu
auth_mode: token
max_workers: 1
idle_timeout_minutes: 5
provider:
  type: gcp
  region: us-west4
  availability_zone: us-west4-a
  project_id: PROJECT_ID
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    max_workers: 0
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  tpu:
    resources: {CPU: 112, TPU: 4}
    min_workers: 0
    max_workers: 1
    node_config:
      acceleratorType: v5litepod-4
      runtimeVersion: v2-alpha-tpuv5-lite

file_mounts:
  ~/raydp-src: .
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git", "**/.git/**"]

setup_commands:
  # The TPU image is Ubuntu 22.04, whose Python is 3.10.
  # Ray's ssh has a terminal, on which apt would otherwise open a dialog and wait.
  - sudo DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l add-apt-repository -y ppa:deadsnakes/ppa
  - >-
    sudo DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l
    apt-get -o DPkg::Lock::Timeout=600 install -qy python3.11-venv libpython3.11
  - sh ~/raydp-src/clusters/install.sh tpu
# The commands below replace Ray's defaults, which would install a nightly build and open the dashboard to the network.
head_setup_commands:
  - ~/raydp-env/bin/pip install -q -c ~/raydp-src/constraints.txt google-api-python-client cryptography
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
