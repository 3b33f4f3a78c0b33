// Just enough of the protobuf wire format to write an ONNX model without linking to protobuf.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

class Message {
 public:
  Message& Integer(int field, int64_t value) {
    Tag(field, kVarint);
    Varint(value);
    return *this;
  }

  Message& Float(int field, float value) {
    Tag(field, kFixed32);
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  Message& Bytes(int field, std::string_view value) {
    Tag(field, kDelimited);
    Varint(value.size());
    bytes_.append(value);
    return *this;
  }

  Message& Child(int field, const Message& child) { return Bytes(field, child.bytes_); }

  const std::string& bytes() const { return bytes_; }

 private:
  enum WireType { kVarint = 0, kDelimited = 2, kFixed32 = 5 };

  void Tag(int field, WireType type) { Varint(field << 3 | type); }

  void Varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<char>(value | 0x80));
    bytes_.push_back(static_cast<char>(value));
  }

  std::string bytes_;
};
