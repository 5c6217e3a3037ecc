from .tracing.trace import trace
