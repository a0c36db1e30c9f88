# The config that the Kubernetes manifests and the schedules name. Put your own model and data in it.
name: intents
task: text-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  loader: support_tickets:load
  max_length: 64
parameters:
  training.learning_rate: {min: 1e-4, max: 3e-3, log: true}
search:
  max_trials: 8
  max_minutes: 240  # The manifests' deadline is longer, so a slow sweep still ends with a winner.
notify: ${NOTIFY_URL:-}
output_dir: ../sweeps
