"""What a run learns: the next token, the caller's own loss, preferences or rewards.

Each objective is a `TokenLoss`, and a way to turn a batch of examples into documents with extras for that loss.
"""
