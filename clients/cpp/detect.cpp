// From an image file to boxes and pasted masks, with ONNX Runtime. OpenCV reads and writes files.
//
//   detect model.onnx photo.jpg [MASK_FOLDER]
//
// Prints "class score x0 y0 x1 y1" for each detection, and writes its mask as N.png.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <map>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace fs = std::filesystem;

// Stretches side x side probabilities over the box, bilinearly and with zeros around them.
cv::Mat paste(const float* probs, int side, const float* box, int height, int width) {
  auto at = [&](int row, int column) {
    bool inside = row >= 0 && row < side && column >= 0 && column < side;
    return inside ? probs[row * side + column] : 0.0f;
  };
  cv::Mat mask = cv::Mat::zeros(height, width, CV_8U);
  for (int y = std::max(0, int(box[1])); y < std::min<float>(height, box[3]); ++y) {
    for (int x = std::max(0, int(box[0])); x < std::min<float>(width, box[2]); ++x) {
      float v = (y + 0.5f - box[1]) / (box[3] - box[1]) * side - 0.5f;
      float u = (x + 0.5f - box[0]) / (box[2] - box[0]) * side - 0.5f;
      int row = std::floor(v), column = std::floor(u);
      float down = v - row, across = u - column;
      float upper = at(row, column) * (1 - across) + at(row, column + 1) * across;
      float lower = at(row + 1, column) * (1 - across) + at(row + 1, column + 1) * across;
      mask.at<uint8_t>(y, x) = upper * (1 - down) + lower * down >= 0.5f ? 255 : 0;
    }
  }
  return mask;
}

void run(const fs::path& model, const char* image, const fs::path& mask_folder) {
  cv::Mat pixels = cv::imread(image);
  if (pixels.empty()) throw std::runtime_error(std::string(image) + " cannot be read as an image");
  cv::cvtColor(pixels, pixels, cv::COLOR_BGR2RGB);
  int height = pixels.rows, width = pixels.cols;

  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  env.DisableTelemetryEvents();
  Ort::Session session(env, model.c_str(), Ort::SessionOptions());
  const int64_t shape[] = {height, width, 3};
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto input = Ort::Value::CreateTensor(memory, pixels.data, size_t(height) * width * 3, shape, 3);
  std::map<std::string, Ort::Value> found;
  std::vector<std::string> names = session.GetOutputNames();
  std::vector<const char*> wanted;
  for (const auto& name : names) wanted.push_back(name.c_str());
  const char* given = "image";
  auto values = session.Run(Ort::RunOptions(), &given, &input, 1, wanted.data(), wanted.size());
  for (size_t n = 0; n < names.size(); ++n) found.emplace(names[n], std::move(values[n]));

  auto shape_of = [&](auto name) { return found.at(name).GetTensorTypeAndShapeInfo().GetShape(); };
  if (!found.count("boxes") || shape_of("boxes")[1] != 4)
    throw std::runtime_error("this model gives no upright boxes");
  if (!mask_folder.empty() && !found.count("mask_probs"))
    throw std::runtime_error("this model gives no mask_probs; leave out the folder");
  int64_t count = shape_of("boxes")[0];
  if (found.count("num_detections")) count = *found.at("num_detections").GetTensorData<int64_t>();
  for (int64_t n = 0; n < count; ++n) {
    const float* box = found.at("boxes").GetTensorData<float>() + 4 * n;
    std::printf("%d %f %f %f %f %f\n", int(found.at("classes").GetTensorData<int64_t>()[n]),
                found.at("scores").GetTensorData<float>()[n], box[0], box[1], box[2], box[3]);
    if (mask_folder.empty()) continue;
    int side = shape_of("mask_probs")[1];
    const float* probs = found.at("mask_probs").GetTensorData<float>() + n * side * side;
    fs::create_directories(mask_folder);
    fs::path file = mask_folder / (std::to_string(n) + ".png");
    if (!cv::imwrite(file.string(), paste(probs, side, box, height, width)))
      throw std::runtime_error("cannot write " + file.string());
  }
}

int main(int argc, char** argv) {
  try {
    if (argc < 3 || argc > 4) throw std::runtime_error("usage: detect MODEL IMAGE [MASK_FOLDER]");
    run(argv[1], argv[2], argc == 4 ? argv[3] : "");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
}
