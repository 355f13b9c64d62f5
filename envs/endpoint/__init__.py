"""OpenAI's and Anthropic's protocols over HTTP, for a program in training and for `serve`."""
