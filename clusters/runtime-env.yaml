# For a cluster that has Ray 2.61 but not raydp. From the checkout's root:
#   ray job submit --working-dir . --runtime-env clusters/runtime-env.yaml -- raydp sweep jobs/lenet.yaml
# To submit from your own project, replace the last line under `pip` with this one:
#   - raydp-runner @ git+URL_OF_THIS_REPOSITORY@COMMIT
# The pins are those of constraints.txt. Ray reuses an environment while this text is the same, so they stand here.
pip:
  - alembic==1.20.1
  - cloudpickle==3.1.3
  - filelock==4.7.0
  - Jinja2==3.1.6
  - matplotlib==3.11.2
  - mlflow==3.18.2
  - numpy==2.4.6
  - nvidia-ml-py==13.620.70
  - optuna==5.1.0
  - pandas==3.1.2
  - pathspec==1.1.1
  - psutil==7.2.2
  - pyarrow==26.0.1
  - pydantic==2.14.4
  - PyYAML==6.0.5
  - ray==2.61.0
  - requests==2.34.2
  - rich==15.0.0
  - scipy==1.17.1
  - SQLAlchemy==2.1.10
  - torch==2.14.1
  - torchvision==0.29.1
  - typer==0.29.5
  - webencodings==0.6.1
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
config:
  setup_timeout_seconds: 1800  # PyTorch is several gigabytes
