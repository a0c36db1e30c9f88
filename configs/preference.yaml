# Teaches a chat winner to prefer the more polite of two answers, by DPO. CHAT_WINNER is the `best.model_dir`
# of a sweep of chat.yaml, which holds out the same rows.
task: preference
model:
  name: ${CHAT_WINNER:-HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {rank: 8, alpha: 16}
data:
  files: ${DATA_DIR}/instructions/train.json
  max_rows: 128
  max_length: 256
training:
  num_train_epochs: 1
  batch_size: 8
  learning_rate: 2e-4
parameters:
  training.beta: [0.05, 0.3]
memory:
  limit: 1.2GB
