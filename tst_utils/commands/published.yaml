# Published figures. Tables 1 to 12 and Figure 2: "A Reproducibility Study of Decoupling Feature Extraction and
# Classification Layers for Calibrated Neural Networks". Tables 13 and 14: Jordahn and Olmos (2024), as that study
# reprints them. A row is [label, DATASET/MODEL/LOSS/SEED of its base, model, m, figures as printed].
tables:
  1:
    title: Main results
    columns: [test/accuracy, test/ece, test/mce, train/nll, test/nll]
    rows:
      - ["CIFAR-10 V-TST, m=10", cifar10/wrn-28-10/ce/1, vtst-z128, 10, ["92.44 ± 0.02", "1.38 ± 0.100", "21.26 ± 6.44", "0.0655 ± 0.0004", "0.2579 ± 0.0017"]]
      - ["CIFAR-10 V-TST, m=1", cifar10/wrn-28-10/ce/1, vtst-z32, 1, ["90.9 ± 0.03", "1.78 ± 0.148", "24.80 ± 8.981", "0.1116 ± 0.0012", "0.3732 ± 0.0041"]]
      - ["CIFAR-10 TST", cifar10/wrn-28-10/ce/1, tst-z128, null, ["92.55 ± 0.01", "3.34 ± 0.016", "24.68 ± 3.883", "0.0532 ± 0.0002", "0.2516 ± 0.0007"]]
      - ["CIFAR-10 Temp. WRN", cifar10/wrn-28-10/ce/1, temperature-truncated, null, ["92.52", "4.70", "25.2", "0.0616", "0.3024"]]
      - ["CIFAR-10 WRN", cifar10/wrn-28-10/ce/1, base, null, ["92.52", "6.06", "36.28", "0.1031", "0.5124"]]
      - ["CIFAR-100 V-TST, m=10", cifar100/wrn-28-10/ce/1, vtst-z512, 10, ["64.32 ± 0.09", "9.92 ± 0.288", "21.74 ± 1.349", "0.5008 ± 0.0082", "1.4159 ± 0.0034"]]
      - ["CIFAR-100 V-TST, m=1", cifar100/wrn-28-10/ce/1, vtst-z128, 1, ["62.35 ± 0.07", "10.71 ± 0.318", "20.48 ± 0.780", "0.6064 ± 0.0049", "1.5634 ± 0.0045"]]
      - ["CIFAR-100 TST", cifar100/wrn-28-10/ce/1, tst-z512, null, ["61.82 ± 0.16", "10.32 ± 0.560", "20.55 ± 2.404", "0.6448 ± 0.0098", "1.5212 ± 0.0067"]]
      - ["CIFAR-100 Temp. WRN", cifar100/wrn-28-10/ce/1, temperature-truncated, null, ["52.31", "2.72", "6.42", "1.2029", "1.8358"]]
      - ["CIFAR-100 WRN", cifar100/wrn-28-10/ce/1, base, null, ["52.31", "17.38", "27.52", "1.1451", "2.0083"]]
      - ["CIFAR-100 WRN, 2nd seed", cifar100/wrn-28-10/ce/2, base, null, ["51.54", "14.72", "27.03", "1.2923", "2.0009"]]
    note: The paper does not give the second seed; ours is 2.
  2:
    title: Main results under shift and OOD
    columns: [shift/ece, shift/mce, ood/auroc, ood/fpr95]
    rows:
      - ["CIFAR-10 V-TST, m=10", cifar10/wrn-28-10/ce/1, vtst-z128, 10, ["9.41 ± 0.3", "20.33 ± 0.66", "0.851 ± 0.003", "0.702 ± 0.002"]]
      - ["CIFAR-10 V-TST, m=1", cifar10/wrn-28-10/ce/1, vtst-z32, 1, ["12.53 ± 0.29", "20.19 ± 0.56", "0.766 ± 0.003", "0.778 ± 0.003"]]
      - ["CIFAR-10 TST", cifar10/wrn-28-10/ce/1, tst-z128, null, ["13.09 ± 0.04", "29.32 ± 0.10", "0.883 ± 0.001", "0.688 ± 0.003"]]
      - ["CIFAR-10 Temp. WRN", cifar10/wrn-28-10/ce/1, temperature-truncated, null, ["16.44", "37.93", "0.885", "0.698"]]
      - ["CIFAR-10 WRN", cifar10/wrn-28-10/ce/1, base, null, ["20.06", "45.62", "0.874", "0.708"]]
      - ["CIFAR-100 V-TST, m=10", cifar100/wrn-28-10/ce/1, vtst-z512, 10, ["20.30 ± 0.42", "32.39 ± 0.66", "0.727 ± 0.002", "0.817 ± 0.002"]]
      - ["CIFAR-100 V-TST, m=1", cifar100/wrn-28-10/ce/1, vtst-z128, 1, ["21.15 ± 0.40", "34.01 ± 0.60", "0.717 ± 0.002", "0.828 ± 0.002"]]
      - ["CIFAR-100 TST", cifar100/wrn-28-10/ce/1, tst-z512, null, ["21.13 ± 0.76", "30.82 ± 1.13", "0.692 ± 0.002", "0.846 ± 0.004"]]
      - ["CIFAR-100 Temp. WRN", cifar100/wrn-28-10/ce/1, temperature-truncated, null, ["11.09", "20.46", "0.677", "0.878"]]
      - ["CIFAR-100 WRN", cifar100/wrn-28-10/ce/1, base, null, ["28.15", "43.18", "0.658", "0.885"]]
      - ["CIFAR-100 WRN, 2nd seed", cifar100/wrn-28-10/ce/2, base, null, ["26.10", "39.61", "0.655", "0.858"]]
    note: The paper does not give the second seed; ours is 2.
  3:
    title: A small CNN
    columns: [test/accuracy, test/ece, test/mce]
    rows:
      - ["V-TST, m=10", cifar10/cnn/ce/1, vtst-z512, 10, ["71.25 ± 0.04", "1.82 ± 0.07", "8.85 ± 1.42"]]
      - ["V-TST, m=1", cifar10/cnn/ce/1, vtst-z128, 1, ["67.85 ± 0.07", "1.25 ± 0.08", "6.55 ± 1.17"]]
      - ["TST, Z=128", cifar10/cnn/ce/1, tst-z128, null, ["71.03 ± 0.04", "1.11 ± 0.05", "18.64 ± 0.49"]]
      - ["TST", cifar10/cnn/ce/1, tst-z32, null, ["70.55 ± 0.05", "0.73 ± 0.05", "14.80 ± 1.98"]]
      - ["CNN", cifar10/cnn/ce/1, base, null, ["70.83", "0.80", "19.46"]]
  4:
    title: A fine-tuned ViT
    columns: [test/accuracy, test/ece, test/mce]
    rows:
      - ["V-TST, m=10", tiny-imagenet/vit-b16/ce/1, vtst-z128, 10, ["84.36 ± 0.04", "3.35 ± 0.07", "12.46 ± 0.81"]]
      - ["V-TST, m=1", tiny-imagenet/vit-b16/ce/1, vtst-z128, 1, ["83.64 ± 0.08", "1.56 ± 0.08", "11.13 ± 1.17"]]
      - ["TST", tiny-imagenet/vit-b16/ce/1, tst-z128, null, ["83.98 ± 0.05", "6.11 ± 0.11", "22.03 ± 2.03"]]
      - ["FT ViT-B/16", tiny-imagenet/vit-b16/ce/1, base, null, ["83.38", "3.33", "13.60"]]
  5:
    title: Other architectures
    columns: [test/accuracy, test/ece, test/mce, shift/ece, shift/mce, ood/auroc, ood/fpr95]
    rows:
      - ["ResNet-50 V-TST, m=10", cifar10/resnet50/ce/1, vtst-z128, 10, ["89.80 ± 0.03", "0.95 ± 0.081", "13.15 ± 2.07", "6.36 ± 0.24", "11.17 ± 0.38", "0.776 ± 0.004", "0.810 ± 0.003"]]
      - ["ResNet-50 V-TST, m=1", cifar10/resnet50/ce/1, vtst-z32, 1, ["86.77 ± 0.09", "1.60 ± 0.075", "30.52 ± 6.829", "10.95 ± 0.40", "15.40 ± 0.63", "0.719 ± 0.001", "0.852 ± 0.002"]]
      - ["ResNet-50 TST", cifar10/resnet50/ce/1, tst-z128, null, ["89.77 ± 0.02", "4.19 ± 0.016", "18.25 ± 1.670", "13.38 ± 0.06", "25.94 ± 0.10", "0.845 ± 0.001", "0.753 ± 0.004"]]
      - ["Temp. ResNet-50", cifar10/resnet50/ce/1, temperature-truncated, null, ["89.74", "5.82", "22.09", "16.83", "33.82", "0.861", "0.744"]]
      - ["ResNet-50", cifar10/resnet50/ce/1, base, null, ["89.74", "8.01", "34.75", "21.58", "44.94", "0.852", "0.762"]]
      - ["EfficientNet-B5 V-TST, m=10", cifar10/efficientnet-b5/ce/1, vtst-z128, 10, ["76.93 ± 0.04", "4.97 ± 0.267", "16.40 ± 1.926", "13.90 ± 0.34", "20.73 ± 0.55", "0.683 ± 0.001", "0.905 ± 0.001"]]
      - ["EfficientNet-B5 V-TST, m=1", cifar10/efficientnet-b5/ce/1, vtst-z32, 1, ["74.87 ± 0.08", "4.85 ± 0.270", "14.99 ± 1.615", "14.54 ± 0.26", "19.91 ± 0.36", "0.663 ± 0.001", "0.906 ± 0.002"]]
      - ["EfficientNet-B5 TST", cifar10/efficientnet-b5/ce/1, tst-z128, null, ["77.10 ± 0.04", "7.20 ± 0.225", "43.68 ± 8.575", "16.54 ± 0.30", "25.43 ± 0.47", "0.689 ± 0.001", "0.909 ± 0.001"]]
      - ["Temp. EfficientNet-B5", cifar10/efficientnet-b5/ce/1, temperature-truncated, null, ["76.48", "0.76", "6.05", "8.95", "12.80", "0.681", "0.920"]]
      - ["EfficientNet-B5", cifar10/efficientnet-b5/ce/1, base, null, ["76.48", "8.21", "80.68", "18.58", "28.35", "0.678", "0.917"]]
    note: >-
      The paper's EfficientNet is a variant of its own, with 33.3M parameters and 640 features. Ours is torchvision's,
      with 28.4M and 2,048, so those rows compare different networks.
  6:
    title: Depth of the head
    columns: [test/accuracy, test/ece, test/mce, train/nll, test/nll]
    rows:
      - ["V-TST, l=4, m=10", cifar10/wrn-28-10/ce/1, vtst-z128-l4, 10, ["92.50 ± 0.02", "1.95 ± 0.141", "26.08 ± 5.912", "0.0733 ± 0.0006", "0.2823 ± 0.0029"]]
      - ["V-TST, l=4, m=1", cifar10/wrn-28-10/ce/1, vtst-z32-l4, 1, ["91.65 ± 0.05", "1.71 ± 0.029", "27.94 ± 8.612", "0.1227 ± 0.0011", "0.3971 ± 0.0026"]]
      - ["TST, l=4", cifar10/wrn-28-10/ce/1, tst-z128-l4, null, ["92.52 ± 0.02", "3.50 ± 0.280", "23.36 ± 2.717", "0.0547 ± 0.0002", "0.2588 ± 0.0010"]]
      - ["TST, l=4, Z=10", cifar10/wrn-28-10/ce/1, tst-z10-l4, null, ["91.64 ± 0.11", "2.45 ± 0.150", "14.74 ± 0.997", "0.0702 ± 0.0021", "0.3052 ± 0.0091"]]
      - ["TST, l=1", cifar10/wrn-28-10/ce/1, tst-l1, null, ["92.52 ± 0.02", "6.69 ± 1.203", "18.37 ± 2.763", "0.0526 ± 0.00001", "0.2408 ± 0.0016"]]
    misprints:
      - rows: ["TST, l=1"]
        column: test/ece
        note: "6.69 is a misprint: the study's result file gives 2.69."
      - rows: ["V-TST, l=4, m=1"]
        column: label
        note: "The paper says Z = 128, but its m = 1 rows with a cross-entropy second stage used Z = 32, as ours do."
  7:
    title: Depth of the head under shift and OOD
    columns: [shift/ece, shift/mce, ood/auroc, ood/fpr95]
    rows:
      - ["V-TST, l=4, m=10", cifar10/wrn-28-10/ce/1, vtst-z128-l4, 10, ["11.86 ± 0.39", "28.16 ± 0.99", "0.802 ± 0.007", "0.695 ± 0.003"]]
      - ["V-TST, l=4, m=1", cifar10/wrn-28-10/ce/1, vtst-z32-l4, 1, ["12.47 ± 0.29", "17.07 ± 0.47", "0.71 ± 0.004", "0.773 ± 0.004"]]
      - ["TST, l=4", cifar10/wrn-28-10/ce/1, tst-z128-l4, null, ["13.45 ± 0.04", "30.25 ± 0.09", "0.875 ± 0.002", "0.727 ± 0.013"]]
      - ["TST, l=4, Z=10", cifar10/wrn-28-10/ce/1, tst-z10-l4, null, ["11.69 ± 0.43", "24.54 ± 0.90", "0.883 ± 0.001", "0.688 ± 0.003"]]
      - ["TST, l=1", cifar10/wrn-28-10/ce/1, tst-l1, null, ["11.46 ± 0.27", "25.35 ± 0.65", "0.884 ± 0.001", "0.682 ± 0.002"]]
    misprints:
      - rows: ["V-TST, l=4, m=1"]
        column: label
        note: "The paper says Z = 128, but its m = 1 rows with a cross-entropy second stage used Z = 32, as ours do."
  8:
    title: Five training samples
    columns: [test/accuracy, test/ece, test/mce, shift/ece, shift/mce, ood/auroc, ood/fpr95]
    rows:
      - ["V-TST, n=5, m=10", cifar10/wrn-28-10/ce/1, vtst-z128-n5, 10, ["92.45 ± 0.02", "1.53 ± 0.081", "13.90 ± 1.979", "9.65 ± 0.21", "20.55 ± 0.48", "0.852 ± 0.002", "0.697 ± 0.002"]]
      - ["V-TST, n=5, m=1", cifar10/wrn-28-10/ce/1, vtst-z32-n5, 1, ["91.04 ± 0.06", "1.62 ± 0.103", "18.89 ± 6.873", "12.57 ± 0.22", "20.08 ± 0.39", "0.762 ± 0.004", "0.779 ± 0.004"]]
    misprints:
      - rows: ["V-TST, n=5, m=1"]
        column: label
        note: "The paper says Z = 128, but its m = 1 rows with a cross-entropy second stage used Z = 32, as ours do."
  9:
    title: Focal loss
    columns: [test/accuracy, test/ece, test/mce, train/nll, test/nll]
    rows:
      - ["V10-FL2", cifar10/wrn-28-10/fl/1, vtst-z128-fl, 10, ["91.77 ± 0.03", "11.72 ± 0.148", "20.94 ± 0.934", "0.2016 ± 0.0018", "0.3694 ± 0.0016"]]
      - ["V1-FL2", cifar10/wrn-28-10/fl/1, vtst-z128-fl, 1, ["87.71 ± 0.11", "11.08 ± 0.482", "24.35 ± 1.850", "0.3128 ± 0.0069", "0.5185 ± 0.0054"]]
      - ["FL2", cifar10/wrn-28-10/fl/1, tst-z128-fl, null, ["91.75 ± 0.03", "5.90 ± 0.384", "29.24 ± 8.359", "0.1261 ± 0.0043", "0.2796 ± 0.0034"]]
      - ["FL-TS", cifar10/wrn-28-10/fl/1, temperature-truncated, null, ["91.78", "1.89", "10.25", "0.0880", "0.2524"]]
      - ["FL-B", cifar10/wrn-28-10/fl/1, base, null, ["91.78", "1.57", "27.45", "0.0688", "0.2604"]]
      - ["V10-FLA2", cifar10/wrn-28-10/fla/1, vtst-z128-fla, 10, ["92.02 ± 0.03", "11.82 ± 0.151", "23.31 ± 1.625", "0.1964 ± 0.0016", "0.3692 ± 0.0012"]]
      - ["V1-FLA2", cifar10/wrn-28-10/fla/1, vtst-z128-fla, 1, ["87.73 ± 0.08", "12.08 ± 0.327", "23.75 ± 0.839", "0.3181 ± 0.0044", "0.5259 ± 0.0031"]]
      - ["FLA2", cifar10/wrn-28-10/fla/1, tst-z128-fla, null, ["92.06 ± 0.04", "5.96 ± 0.340", "27.73 ± 6.487", "0.1199 ± 0.0035", "0.2735 ± 0.0030"]]
      - ["FLA-TS", cifar10/wrn-28-10/fla/1, temperature-truncated, null, ["92.14", "1.42", "81.25", "0.077", "0.242"]]
      - ["FLA-B", cifar10/wrn-28-10/fla/1, base, null, ["92.14", "1.97", "22.83", "0.0602", "0.2539"]]
      - ["V10-CE-FL", cifar10/wrn-28-10/ce/1, vtst-z128-fl, 10, ["92.40 ± 0.02", "9.84 ± 0.235", "26.92 ± 6.064", "0.1659 ± 0.0022", "0.3316 ± 0.0020"]]
      - ["V1-CE-FL", cifar10/wrn-28-10/ce/1, vtst-z128-fl, 1, ["89.26 ± 0.08", "10.65 ± 0.403", "25.35 ± 2.224", "0.2667 ± 0.0037", "0.4703 ± 0.0034"]]
      - ["CE-FL", cifar10/wrn-28-10/ce/1, tst-z128-fl, null, ["92.54 ± 0.02", "3.21 ± 0.255", "27.50 ± 4.491", "0.0822 ± 0.0021", "0.2483 ± 0.0024"]]
      - ["V10-FLA-CE", cifar10/wrn-28-10/fla/1, vtst-z128, 10, ["92.04 ± 0.01", "0.80 ± 0.045", "20.33 ± 1.981", "0.0775 ± 0.0004", "0.2861 ± 0.0008"]]
      - ["V1-FLA-CE", cifar10/wrn-28-10/fla/1, vtst-z32, 1, ["90.11 ± 0.04", "1.52 ± 0.129", "20.42 ± 6.653", "0.1351 ± 0.0012", "0.4101 ± 0.0038"]]
      - ["FLA-CE", cifar10/wrn-28-10/fla/1, tst-z128, null, ["92.13 ± 0.03", "2.10 ± 0.032", "14.92 ± 2.292", "0.0595 ± 0.0001", "0.2529 ± 0.0004"]]
      - ["V10-CE2", cifar10/wrn-28-10/ce/1, vtst-z128, 10, ["92.44 ± 0.02", "1.38 ± 0.100", "21.26 ± 6.44", "0.0655 ± 0.0004", "0.2579 ± 0.0017"]]
      - ["V1-CE2", cifar10/wrn-28-10/ce/1, vtst-z32, 1, ["90.9 ± 0.03", "1.78 ± 0.148", "24.80 ± 8.981", "0.1116 ± 0.0012", "0.3732 ± 0.0041"]]
      - ["CE2", cifar10/wrn-28-10/ce/1, tst-z128, null, ["92.55 ± 0.01", "3.34 ± 0.016", "24.68 ± 3.883", "0.0532 ± 0.0002", "0.2516 ± 0.0007"]]
      - ["CE-TS", cifar10/wrn-28-10/ce/1, temperature-truncated, null, ["92.52", "4.7", "25.2", "0.0616", "0.3024"]]
      - ["CE-B", cifar10/wrn-28-10/ce/1, base, null, ["92.52", "6.06", "36.28", "0.1031", "0.5124"]]
    misprints:
      - rows: ["V1-FLA-CE", "V1-CE2"]
        column: label
        note: "The paper says Z = 128, but its m = 1 rows with a cross-entropy second stage used Z = 32, as ours do."
  10:
    title: Focal loss under shift and OOD
    columns: [shift/ece, shift/mce, ood/auroc, ood/fpr95]
    rows:
      - ["V10-FL2", cifar10/wrn-28-10/fl/1, vtst-z128-fl, 10, ["3.92 ± 0.39", "6.07 ± 0.42", "0.799 ± 0.004", "0.768 ± 0.003"]]
      - ["V1-FL2", cifar10/wrn-28-10/fl/1, vtst-z128-fl, 1, ["2.96 ± 0.15", "4.97 ± 0.31", "0.701 ± 0.002", "0.850 ± 0.003"]]
      - ["FL2", cifar10/wrn-28-10/fl/1, tst-z128-fl, null, ["2.44 ± 0.10", "4.75 ± 0.29", "0.876 ± 0.001", "0.672 ± 0.004"]]
      - ["FL-TS", cifar10/wrn-28-10/fl/1, temperature-truncated, null, ["6.28", "11.89", "0.875", "0.701"]]
      - ["FL-B", cifar10/wrn-28-10/fl/1, base, null, ["11.93", "22.21", "0.866", "0.740"]]
      - ["V10-FLA2", cifar10/wrn-28-10/fla/1, vtst-z128-fla, 10, ["4.13 ± 0.36", "6.79 ± 0.42", "0.828 ± 0.004", "0.714 ± 0.004"]]
      - ["V1-FLA2", cifar10/wrn-28-10/fla/1, vtst-z128-fla, 1, ["2.50 ± 0.15", "4.28 ± 0.29", "0.735 ± 0.003", "0.827 ± 0.005"]]
      - ["FLA2", cifar10/wrn-28-10/fla/1, tst-z128-fla, null, ["2.75 ± 0.06", "5.53 ± 0.22", "0.887 ± 0.001", "0.625 ± 0.004"]]
      - ["FLA-TS", cifar10/wrn-28-10/fla/1, temperature-truncated, null, ["7.06", "13.36", "0.88", "0.65"]]
      - ["FLA-B", cifar10/wrn-28-10/fla/1, base, null, ["12.74", "24.30", "0.88", "0.69"]]
      - ["V10-CE-FL", cifar10/wrn-28-10/ce/1, vtst-z128-fl, 10, ["3.92 ± 0.39", "6.07 ± 0.42", "0.799 ± 0.004", "0.768 ± 0.003"]]
      - ["V1-CE-FL", cifar10/wrn-28-10/ce/1, vtst-z128-fl, 1, ["2.25 ± 0.27", "4.20 ± 0.51", "0.745 ± 0.004", "0.810 ± 0.005"]]
      - ["CE-FL", cifar10/wrn-28-10/ce/1, tst-z128-fl, null, ["2.44 ± 0.10", "4.75 ± 0.29", "0.876 ± 0.001", "0.672 ± 0.004"]]
      - ["V10-FLA-CE", cifar10/wrn-28-10/fla/1, vtst-z128, 10, ["10.01 ± 0.16", "19.66 ± 0.37", "0.825 ± 0.002", "0.727 ± 0.003"]]
      - ["V1-FLA-CE", cifar10/wrn-28-10/fla/1, vtst-z32, 1, ["12.65 ± 0.32", "19.19 ± 0.56", "0.762 ± 0.002", "0.790 ± 0.003"]]
      - ["FLA-CE", cifar10/wrn-28-10/fla/1, tst-z128, null, ["11.75 ± 0.07", "23.36 ± 0.16", "0.877 ± 0.001", "0.676 ± 0.002"]]
      - ["V10-CE2", cifar10/wrn-28-10/ce/1, vtst-z128, 10, ["9.41 ± 0.3", "20.33 ± 0.66", "0.851 ± 0.003", "0.702 ± 0.002"]]
      - ["V1-CE2", cifar10/wrn-28-10/ce/1, vtst-z32, 1, ["12.53 ± 0.29", "20.19 ± 0.56", "0.766 ± 0.003", "0.778 ± 0.003"]]
      - ["CE2", cifar10/wrn-28-10/ce/1, tst-z128, null, ["13.09 ± 0.04", "29.32 ± 0.10", "0.883 ± 0.001", "0.688 ± 0.003"]]
      - ["CE-TS", cifar10/wrn-28-10/ce/1, temperature-truncated, null, ["16.44", "37.93", "0.885", "0.698"]]
      - ["CE-B", cifar10/wrn-28-10/ce/1, base, null, ["20.06", "45.62", "0.874", "0.708"]]
    misprints:
      - rows: [CE-FL]
        note: "CE-FL is printed as a repeat of FL2; the study's result file gives a shift ECE of 1.70."
      - rows: [V10-CE-FL]
        note: "V10-CE-FL is printed as a repeat of V10-FL2; the study's result file gives a shift ECE of 4.57."
      - rows: ["V1-FLA-CE", "V1-CE2"]
        column: label
        note: "The paper says Z = 128, but its m = 1 rows with a cross-entropy second stage used Z = 32, as ours do."
  12:
    title: Focal loss, then cross-entropy
    columns: [test/accuracy, test/ece, test/mce, train/nll, test/nll]
    rows:
      - ["V10-FL-CE", cifar10/wrn-28-10/fl/1, vtst-z128, 10, ["91.88 ± 0.02", "0.77 ± 0.054", "20.61 ± 2.488", "0.0821 ± 0.0006", "0.2840 ± 0.0011"]]
      - ["V1-FL-CE", cifar10/wrn-28-10/fl/1, vtst-z32, 1, ["89.82 ± 0.07", "1.52 ± 0.076", "25.68 ± 8.816", "0.1405 ± 0.0017", "0.4124 ± 0.0023"]]
      - ["FL-CE", cifar10/wrn-28-10/fl/1, tst-z128, null, [null, null, null, "0.0652 ± 0.0002", null]]
    misprints:
      - rows: ["V1-FL-CE"]
        column: label
        note: "The paper says Z = 128, but its m = 1 rows with a cross-entropy second stage used Z = 32, as ours do."
    note: >-
      Our copy of this table is partly illegible. The V-TST rows are completed from the study's result files; of the
      TST row only the train NLL is known.
  13:
    title: The original authors' main results
    columns: [test/accuracy, test/ece, test/mce, train/nll, test/nll]
    rows:
      - ["CIFAR-10 V-TST, m=10", cifar10/wrn-28-10/ce/1, vtst-z128, 10, ["92.58 ± 0.02", "1.27 ± 0.101", "28.48 ± 9.006", "0.0671 ± 0.0004", "0.2617 ± 0.0013"]]
      - ["CIFAR-10 V-TST, m=1", cifar10/wrn-28-10/ce/1, vtst-z32, 1, ["91.09 ± 0.06", "1.52 ± 0.144", "14.77 ± 1.781", "0.1125 ± 0.001", "0.3732 ± 0.0043"]]
      - ["CIFAR-10 TST", cifar10/wrn-28-10/ce/1, tst-z128, null, ["92.59 ± 0.02", "2.18 ± 0.353", "14.89 ± 2.249", "0.0573 ± 0.0002", "0.2482 ± 0.004"]]
      - ["CIFAR-10 Temp. WRN", cifar10/wrn-28-10/ce/1, temperature-truncated, null, ["92.53", "4.4", "26.77", "0.063", "0.2965"]]
      - ["CIFAR-10 WRN", cifar10/wrn-28-10/ce/1, base, null, ["92.53", "5.88", "35.84", "0.1038", "0.4944"]]
      - ["CIFAR-100 V-TST, m=10", cifar100/wrn-28-10/ce/1, vtst-z512, 10, ["71.93 ± 0.04", "5.83 ± 0.143", "14.03 ± 0.59", "0.078 ± 0.001", "1.202 ± 0.0052"]]
      - ["CIFAR-100 V-TST, m=1", cifar100/wrn-28-10/ce/1, vtst-z128, 1, ["69.18 ± 0.09", "7.34 ± 0.291", "16.85 ± 0.694", "0.1094 ± 0.0009", "1.4315 ± 0.0104"]]
      - ["CIFAR-100 TST", cifar100/wrn-28-10/ce/1, tst-z512, null, ["71.26 ± 0.06", "7.07 ± 0.084", "16.74 ± 1.942", "0.0887 ± 0.0003", "1.1331 ± 0.002"]]
      - ["CIFAR-100 Temp. WRN", cifar100/wrn-28-10/ce/1, temperature-truncated, null, ["71.55", "15.24", "33.21", "0.0739", "1.3708"]]
      - ["CIFAR-100 WRN", cifar100/wrn-28-10/ce/1, base, null, ["71.56", "21.74", "82.08", "0.1161", "2.2588"]]
    note: Our rows use the latent sizes that the study gives for Table 1.
  14:
    title: The original authors' results under shift and OOD
    columns: [shift/ece, shift/mce, ood/auroc, ood/fpr95]
    rows:
      - ["CIFAR-10 V-TST, m=10", cifar10/wrn-28-10/ce/1, vtst-z128, 10, ["10.41 ± 0.22", "22.92 ± 0.57", "0.821 ± 0.003", "0.751 ± 0.002"]]
      - ["CIFAR-10 V-TST, m=1", cifar10/wrn-28-10/ce/1, vtst-z32, 1, ["12.89 ± 0.3", "21.01 ± 0.58", "0.722 ± 0.005", "0.824 ± 0.006"]]
      - ["CIFAR-10 TST", cifar10/wrn-28-10/ce/1, tst-z128, null, ["11.62 ± 0.75", "25.39 ± 1.74", "0.874 ± 0.002", "0.699 ± 0.009"]]
      - ["CIFAR-10 Temp. WRN", cifar10/wrn-28-10/ce/1, temperature-truncated, null, ["16.45", "36.77", "0.872", "0.746"]]
      - ["CIFAR-10 WRN", cifar10/wrn-28-10/ce/1, base, null, ["20.27", "45.06", "0.891", "0.653"]]
      - ["CIFAR-100 V-TST, m=10", cifar100/wrn-28-10/ce/1, vtst-z512, 10, ["14.3 ± 0.23", "26.96 ± 0.46", "0.791 ± 0.002", "0.809 ± 0.004"]]
      - ["CIFAR-100 V-TST, m=1", cifar100/wrn-28-10/ce/1, vtst-z128, 1, ["16.8 ± 0.4", "30.72 ± 0.63", "0.783 ± 0.004", "0.822 ± 0.006"]]
      - ["CIFAR-100 TST", cifar100/wrn-28-10/ce/1, tst-z512, null, ["17.44 ± 0.08", "28.51 ± 0.14", "0.823 ± 0.002", "0.764 ± 0.006"]]
      - ["CIFAR-100 Temp. WRN", cifar100/wrn-28-10/ce/1, temperature-truncated, null, ["29.58", "47.67", "0.778", "0.816"]]
      - ["CIFAR-100 WRN", cifar100/wrn-28-10/ce/1, base, null, ["40.47", "60.38", "0.785", "0.892"]]
    note: Our rows use the latent sizes that the study gives for Table 1.
figures:
  2:
    title: Cross-entropy and adaptive focal loss, on clean and shifted images
    rows:
      - [CE-B, cifar10/wrn-28-10/ce/1, base, null]
      - [V10-CE2, cifar10/wrn-28-10/ce/1, vtst-z128, 10]
      - [FLA-B, cifar10/wrn-28-10/fla/1, base, null]
      - ["V1-FLA-B (Z=32)", cifar10/wrn-28-10/fla/1, vtst-z32-fla, 1]
