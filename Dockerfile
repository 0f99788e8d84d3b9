# Serves an ONNX artifact, with neither torch nor detectron2. See docs/guides/serve.md.
FROM python:3.12-slim
COPY . /source
RUN pip install --no-cache-dir "/source[onnxruntime,serve]" && rm -r /source
USER nobody
EXPOSE 8000
ENTRYPOINT ["d2trace", "serve", "/artifact", "--host", "0.0.0.0"]
