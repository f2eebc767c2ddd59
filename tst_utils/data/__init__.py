"""Reading images and predictions, and dividing them into splits.

Tables:            `tables` reads any file into `columns`, with `text_tables` for delimited text. `labels` finds the
                   true classes, by the names in `vocabulary`.
Predictions:       `prediction_files` is the reader. It uses `score_columns`, `top_classes` and `class_columns`.
                   `predictions` makes logits of the result, with `probabilities` and `repeated_rows`.
Labelled images:   `user_data` is the reader. It uses `folders`, `folder_tables`, `image_tables`, `hub` or `as_is`,
                   and `labelled_data` holds what they find. `datasets` has the built-in sets, and `classes` matches
                   names to a model's.
Pixels:            `pixels` decodes a file, `preprocessing` sizes it, `images` holds sets of them, and `batches`
                   augments them on a device. `feature_set` is what a backbone makes of them.
Splits and shift:  `splits` divides by `groups`. `shift` loads corrupted test sets, or makes them with `corruptions`.
"""
