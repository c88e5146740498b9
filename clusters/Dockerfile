# The image for kuberay.yaml. From the checkout's root: docker build -f clusters/Dockerfile -t IMAGE .
FROM python:3.11-bookworm
COPY . /raydp
RUN pip install --no-cache-dir -c /raydp/constraints.txt /raydp
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# GKE mounts the NVIDIA driver here, and leaves it to the image to look. The pinned torch needs driver 580 or later.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# Without this file, Ray's head queries the cloud metadata addresses to learn which cloud it runs on.
RUN echo 'provider: {type: kuberay}' > /root/ray_bootstrap_config.yaml
WORKDIR /raydp
