title: Every table of the paper
include: [cifar10, cifar100, cnn, vit, architectures, head-depth, train-samples, focal]
