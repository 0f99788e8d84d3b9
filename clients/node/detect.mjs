// Usage: node detect.mjs model.onnx image.jpg
// Prints one JSON line for each detection. Resizing, normalisation and NMS are in the graph.
import { readFile } from "node:fs/promises";
import * as ort from "onnxruntime-web";
import protobuf from "protobufjs";
import sharp from "sharp";

// onnxruntime-web does not expose metadata, so read that one field of the ONNX file here.
const Model = protobuf
  .parse(
    `message Entry { optional string key = 1; optional string value = 2; }
     message Model { repeated Entry metadata = 14; }`,
  )
  .root.lookupType("Model");

async function readImage(path) {
  const { data, info } = await sharp(path, { ignoreIcc: true })
    .autoOrient()
    .removeAlpha()
    .toColourspace("srgb")
    .raw()
    .toBuffer({ resolveWithObject: true });
  return new ort.Tensor("uint8", new Uint8Array(data), [info.height, info.width, 3]);
}

async function detect(modelPath, imagePath) {
  const model = await readFile(modelPath);
  const entry = Model.decode(model).metadata.find(({ key }) => key === "class_names");
  const names = JSON.parse(entry?.value ?? "[]");
  const session = await ort.InferenceSession.create(model);
  const found = await session.run({ image: await readImage(imagePath) });
  if (!found.boxes) throw new Error(`${modelPath} predicts no boxes`);

  const [rows, width] = found.boxes.dims;
  const count = Number(found.num_detections?.data[0] ?? rows); // A --static graph pads its rows.
  return Array.from({ length: count }, (_, row) => {
    const index = Number(found.classes?.data[row] ?? 0);
    return {
      class: index,
      class_name: names[index] ?? null,
      score: found.scores.data[row],
      box: Array.from(found.boxes.data.subarray(row * width, (row + 1) * width)),
    };
  });
}

try {
  const paths = process.argv.slice(2);
  if (paths.length !== 2) throw new Error("usage: node detect.mjs model.onnx image.jpg");
  for (const detection of await detect(...paths)) console.log(JSON.stringify(detection));
} catch (error) {
  console.error(`error: ${error.message ?? error}`);
  process.exitCode = 2;
}
