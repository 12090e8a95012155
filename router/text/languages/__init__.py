"""Translates a client's regex, GBNF or Lark into a grammar that means the same to llguidance.

llguidance has a lexer in front of its parser. The lexer is quick, but it reads on for as long as
any lexeme can, and never goes back. The parser is exact, but too slow to see every character of
every token. So the work is to find long lexemes that lose no text:

1. `patterns`, `gbnf` and `lark_grammar` read the client's text as `expressions`.
2. `assertions` replaces `^`, `$` and `\\b` by the text that satisfies them.
3. `terminals` finds where it matters that Lark's terminals are greedy.
4. `recursion` turns recursion into repetition where it can, and inlines what is regular.
5. `lexemes` makes each regular part a lexeme, and splits those that have `conflicts`.
6. `spelling` writes the result.

For a string inside a tool call's JSON, `escaping` comes before step 4.

`translate` joins the steps. They have no bounds on time or memory, and their caches never shrink,
so the router runs them only through `grammar_trial`, in a process that ends.
"""
