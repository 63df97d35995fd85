"""Speculative decoding that returns the very tokens and logprobs of plain decoding.

A *drafter* guesses a request's next few tokens. One *verify pass* runs the model over the request's last token and
those drafts, and draws a token at every row, just as a decode step at that position would: a draw depends only on the
logits, the seed and the position. A row's token counts if all drafts before it were the tokens drawn. So a drafter
decides how many tokens a pass yields, and never which.

SGLang's scheduler does the accounting, as it does for its own NGRAM. `worker` takes the place of that algorithm's
worker, and `ngram` and `mtp` are the drafters.
"""
