"""The HTTP server, with OpenAI's API. It needs the extra `serve`."""
