/* Runs a script in Duktape, and prints its value. */
#include <duktape.h>
#include <stdio.h>

static const char script[] =
    "function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }"
    "var counts = {}, words = [], total = fib(20);"
    "for (var i = 0; i < 5000; i++) {"
    "    var word = 'w' + (i * 7919 % 613);"
    "    counts[word] = (counts[word] || 0) + 1;"
    "    words.push({word: word, place: i});"
    "}"
    "words.slice(0, 1000).sort(function (a, b) { return a.word < b.word ? -1 : a.word > b.word ? 1 : 0; })"
    "    .forEach(function (each) { total += counts[each.word] + each.word.length; });"
    "total + JSON.parse(JSON.stringify(words)).length";

int main(void)
{
    duk_context *context = duk_create_heap_default();

    duk_eval_string(context, script);
    printf("%ld\n", (long)duk_get_int(context, -1));
    duk_destroy_heap(context);
    return 0;
}
