/* The header must serve a C compiler too. */
#include "recurc/recurc.h"

recurc_status loadFromC(const char *name) {
  recurc_spec *spec = NULL;
  recurc_status status = recurc_spec_load(name, &spec);
  recurc_spec_free(spec);
  return status;
}
