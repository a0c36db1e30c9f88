# A researcher's own script, unmodified. Its loss compares all pairs of a batch, so it cannot be split.
# A batch of 128 pairs does not fit in the limit: each trial shrinks it, and records the size that it trained with.
name: own-script
task: train_script.py
script:
  env:
    TRAIN_FILE: ${DATA_DIR}/tatoeba_de_en/train.jsonl
    VALIDATION_FILE: ${DATA_DIR}/tatoeba_de_en/validation.jsonl
    TEST_FILE: ${DATA_DIR}/tatoeba_de_en/test.jsonl
    EPOCHS: 2
parameters:
  script.env.LEARNING_RATE: [0.03, 0.1]
  script.env.MARGIN: [0, 0.2]
metric: {name: recall@10, goal: maximize}
memory:
  limit: 20MB
  min_batch_size: 8
  on_oom: shrink  # with the default, `split`, the trials are refused
