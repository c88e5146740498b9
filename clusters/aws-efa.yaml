# AWS: a small head, and up to two nodes of eight A100 GPUs joined by EFA, started on demand.
# This file has never been launched. See "What has run where" in docs/clusters.md.
# Fill in the CAPITALISED values, and run `ray up` from the checkout's root.
# IMAGE_ID is the Deep Learning Base GPU AMI for Ubuntu 24.04 in your region:
#   aws ssm get-parameter --query Parameter.Value --output text --name \
#     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Create PLACEMENT_GROUP with `aws ec2 create-placement-group --strategy cluster --group-name NAME`.
# SECURITY_GROUP_ID must allow ssh from you, and all traffic from and to itself. EFA needs that outbound rule too.
# HEAD_SUBNET_ID is public. WORKER_SUBNET_ID is in the same zone and has a NAT gateway, because an instance with
# several interfaces gets no public address. Ray still requires this attribute on both subnets:
#   aws ec2 modify-subnet-attribute --subnet-id ID --map-public-ip-on-launch
cluster_name: raydp-efa
auth_mode: token
max_workers: 2
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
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
      NetworkInterfaces:
        - {DeviceIndex: 0, AssociatePublicIpAddress: true, SubnetId: HEAD_SUBNET_ID, Groups: [SECURITY_GROUP_ID]}
  gpu:
    resources: {CPU: 96, GPU: 8}
    min_workers: 0
    max_workers: 2
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: IMAGE_ID
      Placement: {GroupName: PLACEMENT_GROUP}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
      NetworkInterfaces:  # one for each of the four network cards
        - {NetworkCardIndex: 0, DeviceIndex: 0, InterfaceType: efa, SubnetId: WORKER_SUBNET_ID, Groups: [SECURITY_GROUP_ID]}
        - {NetworkCardIndex: 1, DeviceIndex: 1, InterfaceType: efa, SubnetId: WORKER_SUBNET_ID, Groups: [SECURITY_GROUP_ID]}
        - {NetworkCardIndex: 2, DeviceIndex: 1, InterfaceType: efa, SubnetId: WORKER_SUBNET_ID, Groups: [SECURITY_GROUP_ID]}
        - {NetworkCardIndex: 3, DeviceIndex: 1, InterfaceType: efa, SubnetId: WORKER_SUBNET_ID, Groups: [SECURITY_GROUP_ID]}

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
worker_setup_commands:
  - /opt/amazon/efa/bin/fi_info -p efa  # fails where EFA is missing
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
    export FI_PROVIDER=efa FI_EFA_USE_DEVICE_RDMA=1 FI_EFA_FORK_SAFE=1;
    efa=/opt/amazon/ofi-nccl/lib:/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu:/opt/amazon/efa/lib;
    export LD_LIBRARY_PATH=$efa${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH};
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
