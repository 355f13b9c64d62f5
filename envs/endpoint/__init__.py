"""OpenAI's chat completions over HTTP, for a program in training and for `serve`."""
