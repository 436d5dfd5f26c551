"""Lists the gates on the error rates of a transcript."""

from edgekiln.config.gates import Gate

SPEECH_GATES = (
    Gate(
        "cer_increase",
        "Most that the character error rate may be above the model's.",
        fp16=0.01,
        quantized=0.02,
        per_changed_token=1,
    ),
    Gate("cer", "Highest character error rate against the transcripts.", 0.3, 0.3, 0.3, is_absolute=True),
    Gate("wer", "Highest word error rate against the transcripts.", is_absolute=True),
)
