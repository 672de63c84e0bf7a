"""The tf.data op that does each step, for whatever needs a real dataset."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime.sequences import batches, loading, steps
from fedcore.runtime.sequences.chains import Link
from fedcore.runtime.sequences.following import Sequences
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.sequences.tensors import TooLargeError
from fedcore.runtime.values import layouts
from fedcore.tensorflow import placement, specs
from fedcore.tensorflow.data.forms import tf_form
from fedcore.tensorflow.executable import Executable
from fedcore.tensorflow.graph import graphs, packing
from fedcore.tensorflow.typing import Concrete, Dataset, Tensor
from fedcore.types import SequenceType, TensorType, tensors
from fedcore.types.arrays import Array

_ops = tf.raw_ops
_plain = tf.autograph.experimental.do_not_convert
_loading: weakref.WeakKeyDictionary[loading.Loader, dict[Any, Any]] = weakref.WeakKeyDictionary()


def build(recipe: Recipe, words: Mapping[Tensor, Array] | None = None, place: int = 0) -> Tensor:
    """The variant of a real dataset that has never been read.

    Given a call's `words`, its functions take keys as they do for that `place` in a cohort.
    """
    own = Recipes.of([recipe]).trimmed()
    numbers = iter(own[0].numbers[2:])
    links = [
        Link(step, form, tuple(itertools.islice(numbers, step.width)))
        for step, form, _ in (own.chain.links if words is None else own.chain.keyed)
    ]
    if words is not None and own.chain.changes:
        # How far a prefetch reads ahead depends on timing, and would decide later orders.
        links = [link for link in links if not isinstance(link.step, steps.Prefetch)]
    rows = dataclasses.replace(own.sequences, steps=(), numbers=())
    with placement.on_host():
        return _of_rows(rows, own.chain.root.form, links, words, place)


def kept(recipe: Recipe) -> Tensor:
    """The variant of one that never changes."""
    if recipe.variant is None:
        recipe.variant = build(recipe)
    return recipe.variant


def _attrs(form: Form) -> dict[str, Any]:
    return tf_form(form).attrs


def _of_rows(
    rows: Sequences,
    form: Form,
    links: Sequence[Link],
    words: Mapping[Any, Array] | None,
    place: int,
) -> Tensor:
    """The variant for one client, whose table holds just its own `rows`."""
    variant: Any = None
    is_keyed = words is not None
    if links and isinstance(first := links[0].step, batches.Epochs) and first.sorts_rows:
        variant, form, links = _sorted_epochs(rows, form, first, links[0]), links[0].form, links[1:]
    elif rows.table.tensors:
        variant = _of_parts(_parts(rows, form), form)
    before = None
    for link in links:
        if isinstance(link.step, steps.Keys) and words is not None:
            made = _with_keys(variant, link.form, words[link.step.function], place)
        elif isinstance(link.step, steps.Repeat) and before and _is_reshuffle(before[1].step):
            made = _shuffle_and_repeat(*before, *link.numbers)
        else:
            made = after(variant, form, link, is_keyed)
        before, variant, form = (variant, link), made, link.form
    return variant


def after(variant: Tensor, form: Form, link: Link, is_keyed: bool = False) -> Tensor:
    """The step on a dataset of this `form`."""
    step, numbers, attrs = link.step, link.numbers, _attrs(link.form)
    given = {"input_dataset": variant, **attrs}
    match step:
        case steps.Range():
            return _ops.RangeDataset(start=numbers[0], stop=numbers[1], step=numbers[2], **attrs)
        case steps.Take() | steps.Skip() | steps.Repeat():
            return getattr(_ops, f"{type(step).__name__}Dataset")(count=numbers[0], **given)
        case steps.Shard():
            return _ops.ShardDataset(num_shards=numbers[0], index=numbers[1], **given)
        case steps.Prefetch():
            return _ops.PrefetchDataset(buffer_size=numbers[0], **given)
        case steps.Cache():
            return _ops.CacheDatasetV2(filename="", cache=_ops.DummyMemoryCache(), **given)
        case steps.Reorder():
            reorder = _plain(lambda *element: tuple(element[index] for index in step.order))
            return specs.to_variant(_dataset(variant, tf_form(form).flat).map(reorder))
        case loading.Load():
            return _loaded(variant, form, step, link)
        case steps.Shuffle():
            return _ops.ShuffleDatasetV3(**_shuffling(numbers, step.reshuffles), **given)
        case batches.Batch():
            return _batch(variant, step, numbers[0], link.form)
        case batches.Epochs():
            return _shuffled_epochs(variant, form, step, link)
        case steps.Filter() if is_keyed and step.function.key_rows:
            found = step.function.stage("FilterDataset", variant, is_keyed, **_attrs(form))
            keyless = _dataset(found, tf_form(form).flat).map(_plain(lambda *element: element[:-1]))
            return specs.to_variant(keyless)
        case steps.Filter():
            return step.function.stage("FilterDataset", variant, is_keyed, **attrs)
    assert isinstance(step, steps.Map)
    op, attrs = "MapDataset", {"preserve_cardinality": True, **attrs}
    if step.parallel is not None:
        op = "ParallelMapDatasetV2"
        attrs.update(num_parallel_calls=step.parallel[0], deterministic=step.parallel[1])
    return step.function.stage(op, variant, is_keyed, **attrs)


def _dataset(variant: Tensor, form: Form) -> Dataset:
    return tf.data.experimental.from_variant(variant, tf_form(form).spec())


def _parts(rows: Sequences, form: Form) -> list[Tensor]:
    pairs = zip(rows.table.tensors, form.components, strict=True)
    return [specs.to_tensor(part) for item, kind in pairs for part in item.parts(kind)]


def _of_parts(parts: Sequence[Tensor], form: Form) -> Tensor:
    if all(map(layouts.is_fixed, form.components)):
        return _ops.TensorSliceDataset(
            components=parts, output_shapes=_attrs(form)["output_shapes"]
        )
    return dataset_of_bundle(_bundle(parts), form.flat_kind)


def _bundle(parts: Sequence[Tensor]) -> Tensor:
    # The last part has a row for each element, whichever way its tensor is packed.
    return packing.bundle(parts, *(tf.constant(end, tf.int64) for end in (0, len(parts[-1]))))


def _shuffling(numbers: Sequence[object], reshuffles: bool) -> dict[str, object]:
    return {
        **dict(zip(("buffer_size", "seed", "seed2"), numbers, strict=True)),
        "seed_generator": _ops.DummySeedGenerator(),
        "reshuffle_each_iteration": reshuffles,
    }


def _is_reshuffle(step: steps.Step) -> bool:
    return isinstance(step, steps.Shuffle) and step.reshuffles


def _shuffle_and_repeat(variant: Tensor, shuffle: Link, count: int) -> Tensor:
    """tf.data joins the two, which then count one pass fewer than they would apart."""
    settings = {**_shuffling(shuffle.numbers, True), **_attrs(shuffle.form)}
    return _ops.ShuffleAndRepeatDatasetV2(input_dataset=variant, count=count, **settings)


def _batch(variant: Tensor, step: batches.Batch | None, size: int, form: Form) -> Tensor:
    if step is None:
        return variant
    given = {"input_dataset": variant, "batch_size": size, "drop_remainder": step.drops_remainder}
    if step.paddings is None:
        return _ops.BatchDatasetV2(**given, **_attrs(form))
    dtypes = (tensors.storage_dtype(leaf.dtype) for leaf in form.components)
    return _ops.PaddedBatchDatasetV2(
        padded_shapes=[np.array(padding.shape, np.int64) for padding in step.paddings],
        padding_values=list(
            map(specs.to_tensor, map(batches.Padding.value, step.paddings, dtypes))
        ),
        output_shapes=_attrs(form)["output_shapes"],
        **given,
    )


def shuffled(variant: Tensor, form: Form, stream: Tensor | int) -> Tensor:
    """In one order. `Dataset.shuffle` would mix in TensorFlow's global seed."""
    return _ops.ShuffleDataset(
        input_dataset=variant,
        buffer_size=tf.data.UNKNOWN_CARDINALITY,
        seed=stream,
        seed2=1,
        reshuffle_each_iteration=False,
        **_attrs(form),
    )


def _epochs(step: batches.Epochs, link: Link, epoch: Any) -> Tensor:
    """`epoch(stream)` gives the variant of one."""
    key, place, _ = link.numbers
    streams = step.streams(key, np.array([place])).view(np.int64)
    if len(streams) == 1:
        return epoch(tf.constant(streams[0]))
    each = _plain(lambda stream: _dataset(epoch(stream), link.form))
    return specs.to_variant(tf.data.Dataset.from_tensor_slices(streams).flat_map(each))


def _shuffled_epochs(variant: Tensor, form: Form, step: batches.Epochs, link: Link) -> Tensor:
    def epoch(stream: Tensor) -> Tensor:
        return _batch(shuffled(variant, form, stream), step.batch, link.numbers[2], link.form)

    return _epochs(step, link, epoch)


def _sorted_epochs(rows: Sequences, form: Form, step: batches.Epochs, link: Link) -> Tensor:
    """All epochs at once if they are small. Otherwise each is sorted when it is reached."""
    with contextlib.suppress(TooLargeError):
        packed = rows.then([step], link.numbers).passes(1)[0].packed(link.form.components)
        return _of_parts(list(map(specs.to_tensor, packed.parts)), link.form)
    parts, count, size = _parts(rows, form), int(rows.counts[0]), link.numbers[2]
    bundle, are_even = _bundle(parts), all(map(layouts.is_fixed, form.components))

    def epoch(stream: Tensor) -> Tensor:
        order = tf.cast(tf.argsort(_sorting_keys(stream, count), stable=True), tf.int64)
        places = tf.data.Dataset.from_tensor_slices(order[: min(step.most, count)])
        if are_even and step.batch is not None:
            places = places.batch(size)
            return specs.to_variant(places.map(_plain(lambda i: [tf.gather(x, i) for x in parts])))
        read = _plain(lambda index: packing.Elements(bundle, form.flat_kind).at(index))
        return _batch(specs.to_variant(places.map(read)), step.batch, size, link.form)

    whole = _dataset(_epochs(step, link, epoch), link.form)
    length = int(np.max(rows.then([step], link.numbers).size()[0].length))
    return specs.to_variant(whole.apply(tf.data.experimental.assert_cardinality(length)))


def _sorting_keys(stream: Tensor, count: int) -> Tensor:
    """The high halves of `steps.splitmix`."""

    def word(number: int) -> Tensor:
        return tf.constant(number, tf.uint64)

    def mixed(words: Tensor, shift: int) -> Tensor:
        return tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, word(shift)))

    places = tf.bitcast(tf.range(1, count + 1, dtype=tf.int64), tf.uint64)
    words = tf.bitcast(stream, tf.uint64) + places * word(steps.SPLITMIX_STEP)
    for shift, factor in steps.SPLITMIX_ROUNDS:
        words = mixed(words, shift) * word(factor)
    return tf.bitcast(tf.bitwise.right_shift(mixed(words, 31), word(32)), tf.int64)


def _loaded(variant: Tensor, form: Form, step: loading.Load, link: Link) -> Tensor:
    key, place = link.numbers
    stream = step.streams(key, place, np.zeros(1, int)).view(np.int64)
    places = tf.data.Dataset.range(2**62)
    if step.seeding is loading.Seeding.PASS:
        places = _dataset(_random_numbers(stream[0]), Form(TensorType(np.int64)))
    known = _loading.setdefault(step.loader, {})
    if (name := (step.seeding, form.components)) not in known:
        with tf.init_scope():
            known[name] = _loading_function(step, form, link.form)
    loaded = _ops.MapDataset(
        input_dataset=specs.to_variant(tf.data.Dataset.zip(_dataset(variant, form), places)),
        other_arguments=[tf.constant(stream)],
        f=known[name],
        preserve_cardinality=True,
        **_attrs(link.form),
    )
    # Reading ahead would seed the global generators while the reader's own code draws from them.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return specs.to_variant(_dataset(loaded, link.form).with_options(options))


def _loading_function(step: loading.Load, before: Form, after: Form) -> Concrete:
    """TensorFlow forgets its Python when it is freed, so it is kept as long as the loader is."""
    step = dataclasses.replace(step, loader=weakref.proxy(step.loader))
    leaves = tf_form(after).leaves

    def load(rows: Array, place: Array, stream: Array) -> list[Array]:
        seeds = step.seeds(stream.view(np.uint64), np.array([place]))
        found = step.loader.load(np.ravel(rows), np.array([np.size(rows)]), seeds)
        return found if np.ndim(rows) else [stack[0, ...] for stack in found]

    def element(*given: Tensor) -> list[Tensor]:
        found = tf.nest.flatten(tf.numpy_function(load, given, [leaf.dtype for leaf in leaves]))
        return list(map(tf.ensure_shape, found, (leaf.shape for leaf in leaves)))

    given = [*tf_form(before).leaves, specs.INT64, tf.TensorSpec([1], tf.int64)]
    return graphs.concrete_function(element, given, "load")


def _random_numbers(seed: object) -> Tensor:
    """Others in each pass."""
    return _ops.RandomDatasetV2(
        seed=seed,
        seed2=1,
        seed_generator=_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
        output_types=[tf.int64],
        output_shapes=[[]],
    )


def _with_keys(variant: Tensor, form: Form, words: Array, place: int) -> Tensor:
    numbers = _random_numbers(place + 1)
    pairs = _batch(numbers, batches.Batch(True), 2, Form(TensorType(np.int64, [2])))
    keys = _ops.MapDataset(
        input_dataset=pairs,
        other_arguments=[specs.to_tensor(words)],
        f=_mixing(),
        preserve_cardinality=True,
        output_types=[tf.int64],
        output_shapes=[words.shape],
    )
    return _ops.ZipDataset(input_datasets=[variant, keys], **_attrs(form))


@functools.cache
def _mixing() -> Concrete:
    given = [tf.TensorSpec([2], tf.int64), tf.TensorSpec([None, 2], tf.int64)]
    return graphs.concrete_function(lambda *both: [tf.bitwise.bitwise_xor(*both)], given, "keys")


def dataset_of_bundle(bundle: Tensor, kind: SequenceType) -> Tensor:
    """As `packing.Elements.as_dataset`, at once and without tracing again."""
    return _dataset_maker(kind)([bundle])[0]


@functools.lru_cache(maxsize=64)
def _dataset_maker(kind: SequenceType) -> Executable:
    def make(bundle: Tensor) -> list[Tensor]:
        return [packing.Elements(bundle, kind).as_dataset()]

    return Executable(graphs.trace(make, [specs.VARIANT], "make_dataset"))
