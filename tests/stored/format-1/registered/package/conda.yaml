channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=23.2.1
- pip:
  - mlflow==3.18.2
  - torch==2.13.0
  - transformers==5.27.1
  - accelerate==1.16.0
  - safetensors==0.8.0
  - numpy==2.4.6
  - pandas==3.1.2
  - psutil==7.2.2
name: mlflow-env
