# Predicts a review's stars. It needs no data files.
task: text-regression
model: google/bert_uncased_L-2_H-128_A-2
data:
  loader: sample_data:rated_reviews
training:
  num_train_epochs: 4
parameters:
  training.learning_rate: [3e-4, 1e-3]
metric: spearman
