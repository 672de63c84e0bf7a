"""Builds a nearest-mean classifier of handwritten digits from secure sums over clients.

The data is scikit-learn's copy of the UCI set "Optical Recognition of Handwritten Digits"
(E. Alpaydin and C. Kaynak, 1998): 1,797 images of 8 x 8 pixels, each from 0 to 16.
"""

import argparse
import collections
import pathlib

import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fedcore as tff

CLASSES, SIDE, BRIGHTEST = 10, 8, 16
CLIENTS, COHORT, ROUNDS = 100, 30, 10


def build_round(data_type: tff.FederatedType, most_examples: int) -> tff.Computation:
    @tff.tensorflow.computation(data_type.member)
    def tally(dataset):
        def add_batch(totals, batch):
            is_class = tf.one_hot(batch["label"], CLASSES, dtype=tf.int32)
            return collections.OrderedDict(
                pixels=totals["pixels"] + tf.matmul(is_class, batch["pixels"], transpose_a=True),
                counts=totals["counts"] + tf.reduce_sum(is_class, axis=0),
            )

        zeros = collections.OrderedDict(
            pixels=tf.zeros([CLASSES, SIDE * SIDE], tf.int32), counts=tf.zeros([CLASSES], tf.int32)
        )
        return dataset.reduce(zeros, add_batch)

    @tff.federated_computation(data_type)
    def class_totals(data):
        bounds = {"pixels": BRIGHTEST * most_examples, "counts": most_examples}
        return tff.federated_secure_sum(tff.federated_map(tally, data), bounds)

    return tff.backends.test.replace_secure_intrinsics_with_bodies(class_totals)


def save_picture(means: np.ndarray, path: pathlib.Path) -> None:
    figure, axes = plt.subplots(2, 5, figsize=(7, 3.4), layout="constrained")
    for digit, axis in enumerate(axes.flat):
        axis.imshow(means[digit].reshape(SIDE, SIDE), cmap="gray_r", vmin=0, vmax=BRIGHTEST)
        axis.set(title=str(digit), xticks=[], yticks=[])
    figure.suptitle("Mean digits, from secure sums")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default="out", help="folder for the picture")
    picture = parser.parse_args().out / "mean_digits.png"

    images, labels = (array.astype(np.int32) for array in load_digits(return_X_y=True))
    images, test_images, labels, test_labels = train_test_split(
        images, labels, test_size=0.2, random_state=0, stratify=labels
    )
    shares = np.array_split(np.arange(len(labels)), CLIENTS)
    datasets = [
        tf.data.Dataset.from_tensor_slices({"pixels": images[rows], "label": labels[rows]}).batch(8)
        for rows in shares
    ]
    rows_of = dict(zip(datasets, shares, strict=True))

    source = tff.program.DatasetDataSource(datasets, seed=0)
    one_round = build_round(source.federated_type, most_examples=max(map(len, shares)))
    print(tff.explain(one_round), end="\n\n")

    cohorts = source.iterator()
    pixels, counts = np.zeros((CLASSES, SIDE * SIDE), np.int64), np.zeros(CLASSES, np.int64)
    for _ in range(ROUNDS):
        cohort = cohorts.select(COHORT)
        totals = one_round(cohort)
        pixels += totals["pixels"]
        counts += totals["counts"]

        rows = np.concatenate([rows_of[dataset] for dataset in cohort])
        is_class = np.eye(CLASSES, dtype=np.int32)[labels[rows]]
        np.testing.assert_array_equal(totals["pixels"], is_class.T @ images[rows])
        np.testing.assert_array_equal(totals["counts"], is_class.sum(axis=0))
    print(f"{ROUNDS} rounds of {COHORT} clients, {counts.sum():,} images: totals match NumPy's.")

    means = pixels / counts[:, None]
    guesses = np.linalg.norm(test_images[:, None] - means, axis=2).argmin(axis=1)
    print(f"Held-out accuracy of the nearest mean: {np.mean(guesses == test_labels):.1%}")
    save_picture(means, picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
