# Adapts a language model to Wikipedia paragraphs. Few rows are used, so that a CPU can run it.
task: causal-lm
model:
  name: distilbert/distilgpt2
  lora: {rank: 8, alpha: 32}
data:
  files: ${DATA_DIR}/wikitext2/train.jsonl
  validation_fraction: 0.05
  max_rows: 192
  max_length: 48
training:
  num_train_epochs: 1
  batch_size: 8
parameters:
  training.learning_rate: [5e-4, 2e-3]
metric: perplexity
memory:
  limit: 600MB
