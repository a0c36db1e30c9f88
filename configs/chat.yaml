# Tunes a small chat model on instructions in Alpaca's form, with LoRA. The loss is on the answers alone.
task: chat
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
data:
  files: ${DATA_DIR}/instructions/train.json
  max_rows: 256
  max_length: 256
training:
  num_train_epochs: 1
  batch_size: 16
parameters:
  training.learning_rate: [3e-4, 1e-3]
memory:
  limit: 1GB
