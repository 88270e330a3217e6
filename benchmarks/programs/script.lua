-- Recurses, fills tables, sorts, works on strings and calls methods, and prints a total.
local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end

local Counter = {}
Counter.__index = Counter
function Counter.new(word, place) return setmetatable({word = word, place = place}, Counter) end
function Counter:weight(counts) return counts[self.word] + #self.word end

local counts, words, total = {}, {}, fib(22)
for i = 1, 20000 do
    local word = "w" .. (i * 7919 % 613)
    counts[word] = (counts[word] or 0) + 1
    words[#words + 1] = Counter.new(word, i)
end
local some, texts = {table.unpack(words, 1, 4000)}, {}
table.sort(some, function(a, b) return a.word < b.word end)
for i, each in ipairs(some) do
    total = total + each:weight(counts)
    texts[i] = string.format("%s=%d", each.word:upper(), each.place)
end
for _, place in table.concat(texts, ","):gmatch("(%w+)=(%d+)") do total = total + tonumber(place) end
print(total)
