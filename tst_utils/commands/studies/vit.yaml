title: ViT-B/16 fine-tuned on Tiny ImageNet
tables: [4]
bases:
  vit: {dataset: tiny-imagenet, model: vit-b16}
heads:
  - {method: [tst, vtst], latent_dim: 128}
evaluation: {shift: none, ood: none, calibrators: [temperature-truncated]}
