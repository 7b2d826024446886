// A clang-tidy plugin that makes it several times faster on files that include MLIR.
//
// The first check that asks for a node's parent makes Clang index the parents of the whole
// translation unit. Nearly all of that is in system headers, where findings are never reported, and
// it takes longer than compiling the file. This limits the index to our own declarations.
// A check that follows calls through system headers, as misc-no-recursion does, would miss those.
#include "clang-tidy/ClangTidyCheck.h"
#include "clang-tidy/ClangTidyModule.h"

using namespace clang;

namespace {

/// It reports nothing. It is a check because those see the translation unit before its contents.
class SkipSystemHeaders : public tidy::ClangTidyCheck {
public:
  using ClangTidyCheck::ClangTidyCheck;

  void registerMatchers(ast_matchers::MatchFinder *finder) override {
    finder->addMatcher(ast_matchers::translationUnitDecl(), this);
  }

  void check(const ast_matchers::MatchFinder::MatchResult &result) override {
    std::vector<Decl *> ours;
    // This skips the precompiled header. The project headers in it are checked with the sources of
    // dialect/, which include them without precompiling them.
    for (Decl *declaration : result.Context->getTranslationUnitDecl()->noload_decls())
      if (!result.SourceManager->isInSystemHeader(declaration->getLocation()))
        ours.push_back(declaration);
    result.Context->setTraversalScope(ours);
  }
};

class Module : public tidy::ClangTidyModule {
public:
  void addCheckFactories(tidy::ClangTidyCheckFactories &factories) override {
    factories.registerCheck<SkipSystemHeaders>("recurc-skip-system-headers");
  }
};

tidy::ClangTidyModuleRegistry::Add<Module> registration("recurc", "Skips system headers");

} // namespace
