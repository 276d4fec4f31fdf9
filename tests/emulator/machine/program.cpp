// Reads the assembler's listing, and gives each instruction its behaviour.
#include <sstream>

#include "machine.h"

static void decode(Instruction& it) {
    std::istringstream opcode(it.opcode);
    for (std::string word; std::getline(opcode, word, '.');) it.words.push_back(word);
    if (it.is("bra") || it.is("ret") || it.is("exit")) {
        it.kind = it.is("bra") ? Instruction::Branch : Instruction::Exit;
        return;
    }
    if (it.has("sync") || it.is("barrier")) it.kind = Instruction::Converging;
    for (auto kind : {synchronization, bulk_copy, matrix_product, memory_access, arithmetic})
        if ((it.run = kind(it))) return;
    throw std::runtime_error(it.opcode + " is not emulated");
}

Program read_program(const char* listing) {
    std::istringstream text(listing);
    auto number = [&] { int value; text >> value; return value; };
    Program program{number()};
    program.parameter_sizes.resize(number());
    for (auto& size : program.parameter_sizes) size = number();
    program.presets.resize(number());
    for (auto& [index, name] : program.presets) text >> index >> name;
    program.instructions.resize(number());
    for (auto& it : program.instructions) {
        text >> it.opcode >> it.guard >> it.is_negated;
        it.operands.resize(number());
        for (auto& operand : it.operands) {
            operand.resize(number());
            for (auto& index : operand) index = number();
        }
        decode(it);
    }
    return program;
}
