"""What both loaders do: epochs of batches, each prepared while the one before it trains."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from edgefuse.graph.checks import Bounds, check_bounds
from edgefuse.graph.store import outside_inference_mode
from edgefuse.sampling.checks import integer
from edgefuse.sampling.drawing.sample import Sample
from edgefuse.sampling.drawing.sampler import Draw, Sampler, Settings
from edgefuse.sampling.fetching.attributes import Attributes, Gathered, home_of
from edgefuse.sampling.fetching.cache import TRIAL_BATCHES, count_uses, fill_caches
from edgefuse.sampling.inputs.links import LinkInputs
from edgefuse.sampling.inputs.nodes import NodeInputs
from edgefuse.sampling.inputs.order import Order, SharedOrder
from edgefuse.sampling.inputs.schedule import derive_seed
from edgefuse.sampling.kernels import HOST
from edgefuse.sampling.stores import AnyData, NodeType, all_stores
from edgefuse.sampling.streams import Enqueued, SideStreams
from edgefuse.sampling.workers import map_ahead

Inputs = NodeInputs | LinkInputs
Job = tuple[Tensor, int]
"""A batch's positions among the inputs, and the key of its random choices."""


class Epochs:
    """It precedes one of PyG's loaders among a class's bases; PyG and Lightning test for those.

    Lightning builds a loader again with a sampler for each rank, from the attributes that are
    named like its arguments. So every argument is kept, as it was given.
    """

    data: AnyData
    subgraph_type: Any
    directed: bool
    transform: Callable[[Any], Any] | None
    transform_sampler_output: Callable[[Any], Any] | None
    filter_per_worker: bool | None
    seed: int | None
    distributed: bool
    cache_bytes: int
    batch_sampler: Any
    sampler: Any
    dataset: Any
    num_workers: int
    pin_memory: bool

    _uses: dict[NodeType, Tensor] | None = None
    _latest_pass: Attributes | None = None
    """Kept so that the memory that it pinned stays pinned for the next."""

    def _keep_arguments(self, arguments: dict[str, Any]) -> Sampler:
        """Takes the constructor's `locals()`, and indexes the graph unless that has been done."""
        own = {name: value for name, value in arguments.items() if name not in ("self", "kwargs")}
        vars(self).update(own, custom_cls=arguments["kwargs"].pop("custom_cls", None))
        self.cache_bytes = integer("cache_bytes", self.cache_bytes, 0)
        if (sampler := own["neighbor_sampler"]) is None:
            kind = self.subgraph_type if self.directed else "induced"
            names = ("replace", "disjoint", "temporal_strategy", "time_attr", "weight_attr")
            sampler = Sampler(self.data, own["num_neighbors"], kind, *(own[name] for name in names))
        elif not isinstance(sampler, Sampler):
            raise TypeError(
                "neighbor_sampler must be the node_sampler or link_sampler of another of "
                f"edgefuse's loaders, not {type(sampler).__name__}"
            )
        self.neighbor_sampler = sampler
        return sampler

    def _schedule(
        self, inputs: Inputs, batch_size: int, shuffle: bool | None, drop_last: bool, kwargs: Any
    ) -> None:
        self._inputs, self.input_data, ids = inputs, inputs.data, inputs.ids
        size, seed = integer("batch_size", batch_size, 1), self.seed
        workers = integer("num_workers", self.num_workers, 0)
        seed = _draw_seed(kwargs.get("generator")) if seed is None else integer("seed", seed, 0)
        kind = SharedOrder if self.distributed else Order
        self._order = kind(ids, size, bool(shuffle), drop_last, seed)
        given = kwargs.get("batch_sampler")
        given = kwargs.get("sampler") if given is None else getattr(given, "sampler", given)
        self._has_own_order = given is None
        if isinstance(self._order, SharedOrder):
            if given is None:
                kwargs["sampler"], shuffle = self._order, False
            elif not isinstance(given, DistributedSampler):
                raise ValueError("distributed=True cannot share out a sampler of your own")
            if dist.is_initialized():
                self._order.agree()

        for name in ("dataset", "collate_fn"):  # from Lightning
            kwargs.pop(name, None)
        if not workers:
            kwargs.pop("persistent_workers", None)
        kwargs |= {"num_workers": workers, "drop_last": drop_last}
        loader: Any = self
        DataLoader.__init__(loader, range(len(ids)), size, shuffle and len(ids) > 0, **kwargs)  # type: ignore[arg-type]
        del loader.collate_fn  # DataLoader's attribute would shadow the method

    @property
    def device(self) -> torch.device:
        """By default it follows `data`. "cuda" is the caller's current GPU, also for a worker."""
        if (device := self.__dict__["device"]) is None:
            stores = all_stores(self.data).values()
            homes = (home_of(value) for store in stores for value in store.values())
            return next((home for home in homes if home.type != "cpu"), HOST)
        if (device := torch.device(device)) == torch.device("cuda"):
            return torch.device("cuda", torch.cuda.current_device())
        return device

    @device.setter
    def device(self, device: torch.device | str | int | None) -> None:
        self.__dict__["device"] = device

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest_pass": None}

    def __len__(self) -> int:
        return len(self._order.schedule if self._has_own_order else self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of this epoch. Passes count from 0 by themselves."""
        self._order.epoch = integer("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        order, inputs = self._order, self._inputs
        epoch, (rank, _) = order.epoch, order.place()
        order.epoch += 1
        inputs.check()
        if self._has_own_order:
            batches = order.batches(order.positions(epoch), order.schedule)
        else:
            batches = (self._positions(index) for index in self.batch_sampler)
            rank = getattr(self.sampler, "rank", rank)
        # The kernels hash a key, so consecutive ones are independent.
        jobs = zip(batches, itertools.count(derive_seed(order.seed, epoch, rank) >> 2))
        attributes = self._attributes(self.data)
        if self.cache_bytes and (readers := attributes.readers_of_nodes()):
            self._uses = self._uses or count_uses(self.neighbor_sampler, self._trial_samples())
            fill_caches(readers, self._uses, self.cache_bytes, attributes.device)
        return map(self._finish, self._batches(attributes, inputs, jobs))

    def collate_fn(self, index: Tensor | Sequence[int]) -> Any:
        """The batch of the inputs at these positions. `loader(index)` and `ZipLoader` call it."""
        job = self._positions(index), _draw_seed(None)
        (batch,) = self._batches(self._attributes(self.data), self._inputs, [job])
        return self._finish(batch)

    def filter_fn(self, batch: Any) -> Any:
        """PyG gathers attributes here, which `collate_fn` has done already."""
        return batch

    def _attributes(self, data: AnyData) -> Attributes:
        pin = self.pin_memory or self.cache_bytes > 0
        attributes = Attributes(data, self.neighbor_sampler, self.device, pin)
        self._latest_pass = attributes
        return attributes

    def _batches(
        self,
        attributes: Attributes,
        inputs: Inputs,
        jobs: Iterable[Job],
        settings: Settings | None = None,
    ) -> Iterator[Any]:
        """With `settings` of their own, the batches are not the caller's to transform."""
        sampler, is_early = self.neighbor_sampler, bool(self.filter_per_worker)
        transform = None if settings else self.transform_sampler_output
        settings = settings or sampler.settings
        side = SideStreams([sampler.device, attributes.device])

        def draw(job: Job) -> Draw:
            return sampler.draw(inputs.seeds(*job), job[1], settings)

        def gather(drawn: Enqueued) -> Gathered:
            sample = sampler.collect(drawn.wait())
            if transform is not None:
                sample = self._checked(sample.updated_from(transform(sample.to_pyg())))
            return attributes.begin(sample, inputs.fields(sample.metadata), is_early)

        def draw_beside(job: Job) -> Enqueued:
            return side.run(draw, job)

        def gather_beside(drawn: Enqueued) -> Enqueued:
            if not is_early and (attributes.has_matrices or transform):  # they read the device
                side.follow_caller()
            return side.run(gather, drawn)

        def at_its_turn(result: Enqueued) -> Any:
            if attributes.readers and not is_early:  # the loop may then write to host memory
                result.wait()
            gathered = side.hand_over(result)
            return outside_inference_mode(lambda: attributes.finish(gathered, is_early))

        with side:
            draws = map_ahead(draw_beside, jobs, self.num_workers, side.gpus)
            # A batch gathered at its turn sees what the loop has written to `data` so far.
            workers, gpus = (self.num_workers, side.gpus) if is_early else (0, [])
            results = map_ahead(gather_beside, draws, workers, gpus)
            try:
                yield from map(at_its_turn, results)
            finally:
                results.close()
                draws.close()

    def _trial_samples(self) -> Iterator[Sample]:
        """Random batches, which leave the epochs as they are."""
        sampler, order = self.neighbor_sampler, self._order
        generator = torch.Generator().manual_seed(0)
        positions = torch.randperm(len(self.dataset), generator=generator, device=HOST)
        for key, at in enumerate(
            itertools.islice(positions.split(order.batch_size), TRIAL_BATCHES)
        ):
            draw = sampler.draw(self._inputs.seeds(at, key), key, sampler.settings)
            if sampler.device.type == "cuda":
                torch.cuda.current_stream(sampler.device).synchronize()
            yield sampler.collect(draw)

    def _finish(self, batch: Any) -> Any:
        return batch if self.transform is None else self.transform(batch)

    def _positions(self, index: Any) -> Tensor:
        positions = torch.as_tensor(index, dtype=torch.int64, device=HOST)
        check_bounds(Bounds("the sampler's batch", positions, 0, len(self.dataset) - 1))
        return positions

    def _checked(self, sample: Sample) -> Sample:
        name, sampler = "the result of transform_sampler_output", self.neighbor_sampler
        for node_type, nodes in sample.nodes.items():
            check_bounds(Bounds(name, nodes.ids, 0, sampler.sizes[node_type] - 1))
        for edge_type, edges in sample.edges.items():
            if edges.ids is not None:
                count = sampler.adjacencies[edge_type].num_edges
                check_bounds(Bounds(name, edges.ids, 0, count - 1))
        return sample


def _draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
