// What PyTorch asks of a device in C++ alone: allocators, streams, events and generators.
// All of it is passed on to Python, by the names in native.py.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <deque>
#include <mutex>

namespace at::native {
void resize_bytes_cpu(c10::StorageImpl*, size_t); // its header takes long to compile
}

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

const Device kDevice(c10::DeviceType::PrivateUse1, 0);
int64_t (*python)(const char*, int64_t, int64_t);
thread_local c10::StreamId current = 0;

int64_t ask(const char* name, int64_t first = 0, int64_t second = 0) {
  int64_t answer = python(name, first, second);
  TORCH_CHECK(answer >= 0, "The simulated device failed in ", name, ", as printed above.");
  return answer;
}

Stream stream_of(c10::StreamId id) { return Stream(Stream::UNSAFE, kDevice, id); }

// Tensors die at any time, even while Python raises or exits. So Python fetches these later.
auto& freed = *new std::deque<void*>;
auto& freed_mutex = *new std::mutex;

void release(void* address) {
  std::lock_guard lock(freed_mutex);
  freed.push_back(address);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    auto address = reinterpret_cast<void*>(nbytes ? ask("pin", nbytes) : 0);
    return {address, address, release, Device(c10::DeviceType::CPU)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
};

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    auto address = reinterpret_cast<void*>(nbytes ? ask("allocate", nbytes, current) : 0);
    TORCH_CHECK_WITH(
        OutOfMemoryError, address || !nbytes, "The simulated device is out of memory. Tried to ",
        "allocate ", nbytes, " bytes, with ", ask("allocated"), " allocated and ", ask("reserved"),
        " reserved of ", ask("capacity"), ".");
    return {address, address, release, kDevice};
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { ask("empty_cache"); }
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    ask("record_stream", reinterpret_cast<int64_t>(data.get()), stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = ask("allocated");
    stats.allocated_bytes[0].peak = ask("peak_allocated");
    stats.reserved_bytes[0].current = ask("reserved");
    stats.reserved_bytes[0].peak = ask("peak_reserved");
    stats.num_alloc_retries = ask("retries");
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { ask("reset_peaks"); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
    return {ask("capacity") - ask("reserved"), ask("capacity")};
  }
};

// An event is the number of its latest record.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static int64_t number(void* event) { return reinterpret_cast<int64_t>(event); }

  c10::DeviceType type() const override { return kDevice.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  void synchronizeDevice(DeviceIndex) const override { ask("synchronize"); }

  Stream getStream(Device) const override { return stream_of(current); }
  Stream getDefaultStream(Device) const override { return stream_of(0); }
  Stream getNewStream(Device, int) const override { return stream_of(ask("new_stream")); }
  Stream exchangeStream(Stream next) const override {
    return stream_of(std::exchange(current, next.id()));
  }
  void synchronizeStream(const Stream& stream) const override {
    ask("synchronize_event", ask("record", stream.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(ask("record", stream.id()));
  }
  void block(void* event, const Stream& stream) const override {
    ask("wait", stream.id(), number(event));
  }
  bool queryEvent(void* event) const override { return ask("query", number(event)); }
  void synchronizeEvent(void* event) const override { ask("synchronize_event", number(event)); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return ask("nanoseconds", number(start), number(end)) / 1e6;
  }
};

struct Generator final : at::CPUGeneratorImpl {
  Generator() {
    device_ = kDevice;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
  bool isPinnedPtr(const void* address) const override {
    return ask("is_pinned", reinterpret_cast<int64_t>(address));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), nbytes);
  }
};

} // namespace

extern "C" void install(decltype(python) callback) {
  python = callback;
  c10::SetAllocator(kDevice.type(), new DeviceAllocator);
  c10::impl::DeviceGuardImplRegistrar(kDevice.type(), new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

extern "C" int64_t current_stream() { return current; }

extern "C" int64_t next_freed() {
  std::lock_guard lock(freed_mutex);
  if (freed.empty()) return 0;
  void* address = freed.front();
  freed.pop_front();
  return reinterpret_cast<int64_t>(address);
}
