"""The bytes that one device holds at its peak, by part and by kind."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from corecli.estimate import activations
from corecli.estimate.parts import FP32_BYTES, Part, Setting
from corecli.layout.memory import Footprint

KINDS = ("weights", "gradients", "optimizer", "gathered", "activations", "logits", "temporary")


@dataclass(frozen=True)
class Memory:
    """A rank peaks as a backward pass begins, when it holds every micro-batch in flight."""

    setting: Setting

    @cached_property
    def footprint(self) -> Footprint:
        """As the layout planner takes it."""
        places = self.setting.parts[1]
        state = [round(sum(each.values())) for each in self._held]
        kept = [round(sum(each.values())) for each in self._kept]
        return Footprint(
            state=tuple(state[index] for index in places),
            activations=tuple(kept[index] for index in places),
            working=round(sum(self._working.values())),
        )

    def by_kind(self, places: list[int], in_flight: list[float]) -> dict[str, int]:
        """For a rank that holds the parts at these places, each with so many micro-batches."""
        total = Counter(self._working)
        for place, count in zip(places, in_flight, strict=True):
            index = self.setting.parts[1][place]
            total.update(self._held[index])
            total.update({kind: size * count for kind, size in self._kept[index].items()})
        return {kind: round(total[kind]) for kind in KINDS if round(total[kind])}

    @property
    def spare(self) -> int:
        """What the head's rank may need besides, with another loss kernel."""
        head = self.setting.parts[0][-1]
        logits = activations.logits(self.setting, head)
        return round(logits * self.setting.execution.spare_logit_bytes)

    @cached_property
    def _held(self) -> list[dict[str, float]]:
        """For each distinct part, what does not grow with the micro-batches in flight."""
        held = [self._state(part) for part in self.setting.parts[0]]
        if self.setting.execution.temporaries:
            held[-1]["temporary"] = max(0, self._head_working - self._layer_working)
        return held

    @cached_property
    def _kept(self) -> list[dict[str, float]]:
        """For each distinct part, what one micro-batch keeps."""
        setting = self.setting
        kept: list[dict[str, float]] = []
        for part in setting.parts[0]:
            if part.kind == "head":
                logits = activations.logits(setting, part) * setting.execution.logit_bytes
                logits *= len(part.products)
                rest = activations.head_bytes(setting, part) - logits
                kept.append({"activations": rest + self._cast(part), "logits": logits})
            elif part.kind == "embedding":
                kept.append({})
            elif setting.workload.recompute == "full":
                kept.append({"activations": activations.stream_bytes(setting)})
            elif setting.workload.recompute == "per_op":
                kept.append({"activations": activations.per_op_bytes(setting, part)})
            else:
                size = activations.layer_bytes(setting, part)
                kept.append({"activations": size + self._cast(part)})
        return kept

    @cached_property
    def _working(self) -> dict[str, float]:
        """What every rank needs once."""
        setting = self.setting
        placeholders = 0.0
        if setting.execution.fused_accumulation:
            # Autograd is handed a stand-in for each weight's gradient, cached for each shape.
            products = {each for part in self._layers for each in part.products}
            shapes = [each for each in products if not (each.routed or each.frozen)]
            placeholders = sum(each.outputs * each.inputs for each in shapes) * setting.width
        return {"temporary": self._layer_working + placeholders + self._update_excess}

    @property
    def _update_excess(self) -> float:
        """By how much the update's buffers outgrow what the passes have freed by then."""
        setting = self.setting
        parts, places = setting.parts
        if not (setting.execution.update_bytes and setting.execution.temporaries):
            return 0.0
        shard = sum(self._shard(parts[index]) for index in places) / setting.workload.pp
        freed = sum(sum(self._kept[index].values()) for index in places)
        freed += max(self._head_working, self._layer_working)
        return max(0.0, shard * setting.execution.update_bytes - freed)

    def _shard(self, part: Part) -> float:
        return self.setting.shard(part.dense, part.routed)

    @property
    def _layers(self) -> tuple[Part, ...]:
        return self.setting.parts[0][1:-1]

    def _state(self, part: Part) -> dict[str, float]:
        setting = self.setting
        execution = setting.execution
        stage = execution.sharding_stage
        whole = part.dense + part.routed
        shard = self._shard(part)
        state = dict.fromkeys(("weights", "gradients", "optimizer"), 0.0)
        if not execution.offloads_weights:
            trained = shard if stage == 3 else whole
            frozen = part.frozen / (setting.shards(False) if stage == 3 else 1)
            weight_bytes = setting.width if setting.has_masters else FP32_BYTES
            state["weights"] = trained * weight_bytes + frozen * setting.width
            state["gradients"] = shard * execution.gradient_bytes
            if setting.keeps_fp8 and not setting.has_fp8_parameters:
                # The cast weights and their transposes. As parameters they replace the bf16 ones.
                state["weights"] += 2 * sum(setting.projection_weights(part))
        if not execution.offloads_optimizer:
            masters = FP32_BYTES if setting.has_masters or execution.fp32_master_weights else 0
            state["optimizer"] = shard * masters + setting.state_bytes(part)
        if stage < 2 or not setting.reduces_every_micro_batch:
            state["gradients"] = whole * execution.gradient_bytes
        # Without a pipeline, a tied head's matrix is counted with the embedding.
        is_tied = part.kind == "embedding" and setting.model.tied and setting.workload.pp == 1
        if stage == 3 and (execution.keeps_gathered != "layer" or part.kind == "head" or is_tied):
            state["gathered"] = part.size * setting.width
        return state

    def _cast(self, part: Part) -> float:
        """Each micro-batch casts weights that are neither stored nor gathered in bf16."""
        if not self.setting.casts_weights or self.setting.execution.sharding_stage == 3:
            return 0.0
        return (part.dense + part.routed) * self.setting.width

    @cached_property
    def _layer_working(self) -> float:
        return max(map(self._working_of, self._layers))

    def _working_of(self, layer: Part) -> float:
        setting = self.setting
        execution = setting.execution
        recompute = setting.workload.recompute
        working = 0.0
        if recompute in ("full", "per_op"):
            working += activations.layer_bytes(setting, layer) + self._cast(layer)
        elif execution.recomputed_modules:
            whole = replace(setting, execution=replace(execution, recomputed_modules=frozenset()))
            working += activations.layer_bytes(whole, layer)
            working -= activations.layer_bytes(setting, layer)
        if not execution.temporaries:
            return working
        # The gradients of the activation's inputs, or those of the scores.
        scores = activations.score_bytes(setting) * (2 if recompute == "selective" else 1)
        gradients = 2 * activations.inner_bytes(setting, layer)
        if layer.has_experts and not execution.fused_dispatch:
            # Those of the tokens' copies, as they are sent and as they are received.
            copies = setting.routed_rows * setting.model.hidden * setting.width
            gradients = max(gradients, 2 * copies)
        working += max(gradients, scores)
        working += 2 * activations.stream_bytes(setting)
        size = layer.dense + layer.routed
        if execution.sharding_stage == 3 and execution.keeps_gathered == "layer":
            working += execution.gathered_layers * layer.size * setting.width
        if execution.sharding_stage >= 2 and setting.reduces_every_micro_batch:
            working += size * (setting.width + execution.reduce_bytes)
        return working

    @cached_property
    def _head_working(self) -> float:
        """The most that the loss or the head's backward pass holds beyond what the head keeps."""
        setting = self.setting
        execution = setting.execution
        head = setting.parts[0][-1]
        logits = activations.logits(setting, head)
        weights = 0 if head.frozen else head.products[0].outputs * head.products[0].inputs
        loss = logits * execution.peak_logit_bytes
        gathered_input = setting.tokens * setting.workload.model.hidden * setting.width
        product = (logits + weights) * setting.width + 2 * gathered_input
        reduction = 0.0
        if execution.sharding_stage >= 2:
            reduction = weights * (setting.width + execution.reduce_bytes)
        return max(loss, product, reduction) - logits * execution.logit_bytes
