"""The HTTP server, and the APIs that it speaks.

Each API has a folder, where `schema.py` turns a body into a `GenerationRequest`, `reply.py` turns
the generation's events into the reply, and `routes.py` joins the two:

- `completions/`: OpenAI's completions and chat completions, and vLLM's routes for tokenizing
- `responses/`: OpenAI's Responses API
- `messages/`: Anthropic's Messages API

No API imports another. The parts of a body that they share are in `schema/`.

A request passes through `http_server.py`, `admission.py` and `app.py` to its API's route. The route
calls `service.py`, which reads the body and starts the generation.
"""
