"""Report text: the shared tokenizer, the rule-based labeller and the scores."""
