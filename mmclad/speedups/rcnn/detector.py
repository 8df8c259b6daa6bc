"""Switches a detector to the batched step, if that gives MMDetection's own losses for it."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from mmcv.ops import RoIAlign
from mmdet.models import (
    BBoxHead,
    CascadeRoIHead,
    CrossEntropyLoss,
    L1Loss,
    RPNHead,
    SingleRoIExtractor,
    SmoothL1Loss,
    StandardRoIHead,
    TwoStageDetector,
)
from mmdet.models.task_modules import (
    AnchorGenerator,
    BboxOverlaps2D,
    DeltaXYWHBBoxCoder,
    MaxIoUAssigner,
    RandomSampler,
)
from mmdet.structures import DetDataSample
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmclad.speedups.layers import mix_in, swap_forward
from mmclad.speedups.rcnn.heads import MaskingRoIExtractor, RoIStage, roi_losses, rpn_step, stages_of
from mmclad.speedups.rcnn.targets import BatchLabels

logger = logging.getLogger(__name__)
_MOST_PER_LEVEL = 4000  # suppression keeps a matrix of this side for each level of each image
_BOX_HEAD_METHODS = (
    'loss_and_target',
    'loss',
    'get_targets',
    '_get_targets_single',
    'refine_bboxes',
    'regress_by_class',
)
_Conditions = Iterator[tuple[str, Any]]


def uncovered_part(detector: TwoStageDetector) -> str | None:
    """The first part or setting that the batched step does not reproduce, if there is one."""
    return next((name for name, holds in _conditions(detector) if not holds), None)


def proposal_config(detector: TwoStageDetector) -> Any:
    """How proposals are made in training."""
    return detector.train_cfg.get('rpn_proposal', detector.test_cfg.rpn)


def _conditions(detector: TwoStageDetector) -> _Conditions:
    """Each is looked at only if those before it hold. Types must be exact, since a subclass may do anything."""
    yield 'loss', type(detector).loss is TwoStageDetector.loss
    yield 'train_cfg', detector.train_cfg
    yield 'rpn_head', detector.with_rpn and type(detector.rpn_head) is RPNHead
    yield from _of_rpn(detector.rpn_head, proposal_config(detector))
    head = detector.roi_head
    yield 'roi_head', type(head) in (StandardRoIHead, CascadeRoIHead) and head.with_bbox and head.train_cfg
    yield 'mask_head', not head.with_mask
    yield 'shared_head', not head.with_shared_head
    # Padding would count in its statistics.
    yield 'BatchNorm in the RoI head', not any(isinstance(module, _BatchNorm) for module in head.modules())
    for stage in stages_of(head):
        yield from _of_stage(stage)


def _of_rpn(head: RPNHead, proposing: Any) -> _Conditions:
    yield 'anchor_generator', type(head.prior_generator) is AnchorGenerator
    yield from _of_targets(head, head.assigner, head.sampler, head.train_cfg)
    yield "RPN's loss_cls", head.loss_cls.use_sigmoid
    yield "RPN's sampler", not head.sampler.add_gt_as_proposals
    yield 'nms_pre', 0 < proposing.get('nms_pre', -1) <= _MOST_PER_LEVEL
    nms = proposing.get('nms') or {}
    yield 'nms', nms.get('type', 'nms') == 'nms' and set(nms) - {'type', 'split_thr'} == {'iou_threshold'}


def _of_stage(stage: RoIStage) -> _Conditions:
    head = stage.box_head
    extractor = stage.extractor
    yield 'bbox_roi_extractor', type(extractor) is SingleRoIExtractor
    yield 'roi_layer', all(type(layer) is RoIAlign and layer.pool_mode == 'avg' for layer in extractor.roi_layers)
    is_plain = all(getattr(type(head), name, None) is getattr(BBoxHead, name) for name in _BOX_HEAD_METHODS)
    yield 'bbox_head', is_plain and head.with_cls and head.with_reg
    yield from _of_targets(head, stage.assigner, stage.sampler, stage.config)
    yield "box head's loss_cls", not head.loss_cls.use_sigmoid


def _of_targets(head: Any, assigner: Any, sampler: Any, config: Any) -> _Conditions:
    yield 'assigner', type(assigner) is MaxIoUAssigner and assigner.perm_repeat_gt_cfg is None
    yield 'neg_iou_thr', isinstance(assigner.neg_iou_thr, float)
    yield 'gt_max_assign_all', assigner.gt_max_assign_all
    yield 'ignore_wrt_candidates', assigner.ignore_wrt_candidates
    yield 'iou_calculator', type(assigner.iou_calculator) is BboxOverlaps2D and assigner.iou_calculator.dtype is None
    yield 'sampler', type(sampler) is RandomSampler and sampler.neg_pos_ub < 0
    yield 'pos_weight', config['pos_weight'] <= 0
    coder = head.bbox_coder
    yield 'bbox_coder', type(coder) is DeltaXYWHBBoxCoder and coder.clip_border and not coder.add_ctr_clamp
    yield 'loss_cls', type(head.loss_cls) is CrossEntropyLoss and not head.loss_cls.use_mask
    yield 'loss_bbox', type(head.loss_bbox) in (L1Loss, SmoothL1Loss) and not head.reg_decoded_bbox


class BatchedRCNN(TwoStageDetector):
    """A two-stage detector whose losses are worked out for all images at once. Its modules and their hooks all run."""

    def loss(self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        features = self.extract_feat(batch_inputs)
        labels = BatchLabels.of(batch_data_samples, batch_inputs.device)
        losses, proposals = rpn_step(self.rpn_head, features, labels, proposal_config(self))
        return losses | roi_losses(self.roi_head, features, proposals, labels)


def batch_training_step(model: nn.Module) -> None:
    """Give a model the batched step if that covers it, and otherwise leave it as it is."""
    if not isinstance(model, TwoStageDetector) or isinstance(model, BatchedRCNN):
        return
    if part := uncovered_part(model):
        logger.info("The batched step does not cover this detector's %s, so it trains image by image.", part)
        return
    mix_in(model, BatchedRCNN)
    swap_forward(model, MaskingRoIExtractor)
