# For a cluster that has Ray 2.61 but not raydp. From the checkout's root:
#   ray job submit --working-dir . --runtime-env clusters/runtime-env.yaml -- raydp sweep jobs/lenet.yaml
# To submit from your own project, replace both lines under `pip` with this one:
#   - raydp-runner @ git+URL_OF_THIS_REPOSITORY@COMMIT
pip:
  - -c ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/constraints.txt
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
config:
  setup_timeout_seconds: 1800  # PyTorch is several gigabytes
