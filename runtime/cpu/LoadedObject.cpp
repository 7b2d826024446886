// A minimal ELF loader. LLVM's JIT linker would do the same, but the library that only runs bundles
// must stay small, and so does not contain it.
#include "runtime/cpu/LoadedObject.h"

#include "dialect/contract/Error.h"

#include <array>
#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <vector>

// A kernel for a processor without F16C converts f16 with these. They come from our own copy of
// libgcc, since the system's has them only from GCC 12. Only their addresses are taken here.
extern "C" void __extendhfsf2();
extern "C" void __truncsfhf2();

namespace recurc::runtime {
namespace {

/// The PLT and GOT entry of one symbol. Relocations have 32-bit displacements, which may not reach
/// a function in libm. So the code calls this stub, which lies beside it and jumps to the full
/// address. The bytes of `jump` are `jmp *2(%rip); ud2`.
struct Stub {
  std::array<uint8_t, 8> jump{0xff, 0x25, 2, 0, 0, 0, 0x0f, 0x0b};
  void *address;
};

Error cannotLoad(const std::string &reason) {
  return {Error::Kind::InvalidSpec,
          "cannot load the CPU kernel: " + reason + "; compile the spec again"};
}

template <class Entry>
const Entry &entryOf(const std::vector<Entry> &table, size_t index) {
  if (index >= table.size())
    throw cannotLoad("its object file points outside a table");
  return table[index];
}

template <class Entry>
std::vector<Entry> read(const std::string &file, size_t offset, size_t bytes) {
  if (offset > file.size() || bytes > file.size() - offset)
    throw cannotLoad("its object file is cut short");
  std::vector<Entry> entries(bytes / sizeof(Entry));
  file.copy(reinterpret_cast<char *>(entries.data()), entries.size() * sizeof(Entry), offset);
  return entries;
}

template <class Entry>
std::vector<Entry> read(const std::string &file, const Elf64_Shdr &section) {
  return read<Entry>(file, section.sh_offset, section.sh_size);
}

void *findInLibraries(const std::string &name) {
  if (name == "__extendhfsf2")
    return reinterpret_cast<void *>(__extendhfsf2);
  if (name == "__truncsfhf2")
    return reinterpret_cast<void *>(__truncsfhf2);
  // Ask libm itself. If the host opened recurc with RTLD_LOCAL, libm may not be in the global
  // scope.
  void *libm = dlopen("libm.so.6", RTLD_NOW);
  if (void *found = libm ? dlsym(libm, name.c_str()) : nullptr)
    return found;
  throw cannotLoad("the system's libraries lack '" + name + "'");
}

void relocate(char *place, const Elf64_Rela &relocation, Stub &stub, bool isExternal) {
  auto store = [&](auto value) { std::memcpy(place, &value, sizeof value); };
  auto displaced = [&](const void *target) {
    return reinterpret_cast<uintptr_t>(target) + relocation.r_addend;
  };
  auto distanceTo = [&](const void *target) {
    return static_cast<int32_t>(displaced(target) - reinterpret_cast<uintptr_t>(place));
  };
  switch (ELF64_R_TYPE(relocation.r_info)) {
  case R_X86_64_64:
    return store(displaced(stub.address));
  case R_X86_64_PC32:
  case R_X86_64_PLT32:
    return store(distanceTo(isExternal ? &stub : stub.address));
  case R_X86_64_GOTPCREL:
  case R_X86_64_GOTPCRELX:
  case R_X86_64_REX_GOTPCRELX:
    return store(distanceTo(static_cast<void *>(&stub.address)));
  default:
    throw cannotLoad("it has a relocation of type " +
                     std::to_string(ELF64_R_TYPE(relocation.r_info)));
  }
}

} // namespace

LoadedObject::LoadedObject(const std::string &file) {
  Elf64_Ehdr header = read<Elf64_Ehdr>(file, 0, sizeof(Elf64_Ehdr))[0];
  auto sections = read<Elf64_Shdr>(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  std::vector<Elf64_Sym> symbols;
  std::vector<char> names;
  for (const Elf64_Shdr &section : sections) {
    if (section.sh_type == SHT_SYMTAB) {
      symbols = read<Elf64_Sym>(file, section);
      names = read<char>(file, entryOf(sections, section.sh_link));
    }
    if ((section.sh_flags & SHF_WRITE) != 0)
      throw cannotLoad("it has writable data");
  }
  names.push_back(0); // In a damaged file, the last name may lack its terminator.

  // The whole file is copied into fresh pages, so its sections keep their offsets and therefore
  // their alignment. The stubs come after it.
  size_t stubStart = (file.size() / sizeof(Stub) + 1) * sizeof(Stub),
         bytes = stubStart + symbols.size() * sizeof(Stub);
  void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    throw std::bad_alloc();
  memory = {static_cast<char *>(mapped), [bytes](char *start) { munmap(start, bytes); }};
  file.copy(memory.get(), file.size());
  auto at = [&](size_t section, size_t offset) {
    offset += entryOf(sections, section).sh_offset;
    if (offset > file.size())
      throw cannotLoad("its object file is cut short");
    return memory.get() + offset;
  };

  std::vector<Stub *> stubs;
  for (const Elf64_Sym &symbol : symbols) {
    std::string name = &entryOf(names, symbol.st_name);
    // The null symbol and those of reserved sections, such as the file's name, have no address.
    void *address = nullptr;
    if (symbol.st_shndx == SHN_UNDEF) {
      if (!name.empty())
        address = findInLibraries(name);
    } else if (symbol.st_shndx < SHN_LORESERVE) {
      address = at(symbol.st_shndx, symbol.st_value);
    }
    stubs.push_back(new (memory.get() + stubStart + stubs.size() * sizeof(Stub))
                        Stub{.address = address});
    if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC)
      functions[name] = address;
  }
  for (const Elf64_Shdr &section : sections)
    if (section.sh_type == SHT_RELA &&
        (entryOf(sections, section.sh_info).sh_flags & SHF_ALLOC) != 0)
      for (const Elf64_Rela &relocation : read<Elf64_Rela>(file, section)) {
        size_t symbol = ELF64_R_SYM(relocation.r_info);
        relocate(at(section.sh_info, relocation.r_offset), relocation, *entryOf(stubs, symbol),
                 symbols[symbol].st_shndx == SHN_UNDEF);
      }
  if (mprotect(mapped, bytes, PROT_READ | PROT_EXEC) != 0)
    throw Error(Error::Kind::Device, "this process may not make memory executable, which the CPU "
                                     "backend needs; allow that, or use a GPU");
}

} // namespace recurc::runtime
