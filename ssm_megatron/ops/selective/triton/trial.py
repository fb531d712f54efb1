"""The tuner's problems."""

from ssm_megatron.ops.ssd.triton.trial import SsdTrial


class SelectiveTrial(SsdTrial):
    operator = "selective_scan"
