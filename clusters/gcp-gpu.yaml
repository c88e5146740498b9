# Google Cloud: a small head, and up to two nodes of four L4 GPUs, started on demand.
# This file has never been launched. See "What has run where" in docs/clusters.md.
# Fill in PROJECT_ID, and run `ray up` from the checkout's root.
cluster_name: raydp
auth_mode: token
max_workers: 2
idle_timeout_minutes: 5
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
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
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  gpu:
    resources: {CPU: 48, GPU: 4}
    min_workers: 0
    max_workers: 2
    node_config:
      machineType: g2-standard-48
      scheduling: {onHostMaintenance: TERMINATE}  # a VM with GPUs cannot migrate
      metadata:
        items:
          - {key: install-nvidia-driver, value: "True"}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580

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
  - ~/raydp-env/bin/pip install -q -c ~/raydp-src/constraints.txt google-api-python-client cryptography
worker_setup_commands:
  - timeout 600 sh -c "until nvidia-smi; do sleep 10; done"  # the driver may still be installing
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # The image's login scripts may set NCCL up for gIB, a network that L4 machines lack. NCCL would then not start.
  - >-
    ulimit -n 65536;
    unset $(compgen -e NCCL_);
    export LD_LIBRARY_PATH=$(echo "$LD_LIBRARY_PATH" | tr : '\n' | grep -v /gib | paste -sd: -);
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
