# One image for the node agent, the extender and the scheduler. See docs/kubernetes.md.
FROM python:3.11-slim
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN pip install --no-cache-dir '/source[kube]' && rm -r /source
ENTRYPOINT ["corelot"]
