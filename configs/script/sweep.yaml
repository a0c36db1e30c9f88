name: script
task: train.py
parameters:
  script.args.lr: [3e-4, 1e-3]
  training.batch_size: [32, 128]
metric: {name: accuracy, goal: maximize}
output_dir: ../../sweeps
